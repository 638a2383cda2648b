"""`tuner.from_torch`, and what the front ends share."""

import subprocess
import sys

import numpy as np
import pytest

import tuner
from registry import TunebookError, dispatch

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
nn = torch.nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.conv, self.norm = nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 5))
        nn.init.normal_(self.norm.running_mean)
        for weight in self.head[2].parameters():
            nn.init.normal_(weight)

    def forward(self, image):
        x = self.stem(image)
        x = (self.norm(self.conv(x)) + x).relu()
        return {"logits": self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.sampled
def test_a_layer_has_one_hash_from_every_front_end(precision):
    pytest.importorskip("onnxscript", reason="PyTorch's exporter needs it")
    module, x = Network().eval(), torch.randn(2, 3, 16, 16)
    file = torch.onnx.export(module, (x,), verbose=False).model_proto
    options = {"precision": precision, "freeze": True}
    with dispatch() as block:
        torch.compile(module, backend="tunebook", options=options)(x)
    models = (
        tuner.load_onnx(file, precision=precision),
        tuner.from_torch(module, (x,), None, precision),
    )
    first, *others = ([task.workload.hash for task in each] for each in (*models, block.misses))
    assert others == [first, first]


def test_a_saved_model_runs_without_pytorch(tmp_path):
    module, x = Network().eval(), torch.randn(5, 3, 16, 16)
    model = tuner.from_torch(module, (x[:2],), {"image": {0: torch.export.Dim("batch")}})
    assert (model.dims, list(model.inputs), list(model.outputs)) == (
        ("batch",),
        ["image"],
        ["logits"],
    )
    run, expected = tuner.compile(model), module(x)["logits"]
    for rows in (5, 1):
        np.testing.assert_allclose(run({"image": x[:rows]})["logits"], expected[:rows], atol=1e-4)
    run.save(tmp_path / "m.tunebook")
    np.savez(tmp_path / "data.npz", x=x, y=expected)
    program = """import sys, numpy, tuner
data = numpy.load("data.npz")
assert abs(tuner.load("m.tunebook")({"image": data["x"]})["logits"] - data["y"]).max() < 1e-4
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_what_cannot_be_compiled_runs_in_pytorch():
    class Picker(nn.Linear):
        def forward(self, x, least, scale=2):
            return super().forward(x[x[:, 0] > least]) * scale, x.kthvalue(2).indices

    module, x = Picker(8, 4), torch.randn(6, 8)
    run = tuner.compile(tuner.from_torch(module, {"x": x, "least": torch.tensor(0.0), "scale": 3}))
    for least in torch.tensor([0.0, 9, -9]):
        results = run({"x": x, "least": least})
        torch.testing.assert_close(
            {name: torch.from_numpy(array) for name, array in results.items()},
            dict(zip(("output_0", "output_1"), module(x, least, 3), strict=True)),
        )
    rows = run.profile({"x": x, "least": least}, runs=1)
    assert any("It runs in PyTorch" in row.resolution.explain() for row in rows)


def test_mistakes_are_named():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    x = torch.ones(2, 3)
    for module, args, words in (
        (torch.relu, (x,), "takes a torch.nn.Module"),
        (nn.ReLU(), "x", "a tuple or a dict"),
        (nn.BatchNorm1d(3), (x,), r"call .eval\(\) first"),
        (Branching(), (x,), "cannot trace Branching"),
    ):
        with pytest.raises(TunebookError, match=words):
            tuner.from_torch(module, args)


def test_a_module_itself_is_told_the_ways_in():
    for call in (tuner.compile, lambda module: tuner.tune(module, ":memory:", trials=1)):
        with pytest.raises(TunebookError, match=r"from_torch.*torch\.compile"):
            call(nn.Sequential(nn.ReLU()))


def test_without_pytorch_the_extra_is_named():
    program = "import sys, tuner; sys.modules['torch'] = None; tuner.from_torch"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'tunebook[torch]'" in done.stderr
