"""What is decided between layers: the order of resizing and convolving, and fused chains."""

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from tests.tuner.frontends.onnx.networks import assert_right, floats, save
from tuner.build.compiled import CompiledModel
from tuner.planning import chains
from tuner.planning.models import ModelTuning

DECODER = """net (float[1, 16, 3, 4] a, float[1, 8, 6, 8] b) => (y) {{
    {resize}
    joined = Concat <axis = 1> (large, b)
    y = Conv (joined, w, bias)
}}"""
RESIZES = {
    "factors": 'large = Resize <mode = "linear"> (a, "", factors)',
    "sizes": 'large = Resize <mode = "cubic"> (a, "", "", sizes)',
}


@pytest.mark.parametrize("how", RESIZES)
def test_an_image_is_convolved_before_it_is_enlarged(how, tmp_path):
    weights = {
        "w": (5, 24, 1, 1),
        "bias": (5,),
        "factors": np.float32([1, 1, 2, 2]),
        "sizes": np.int64([1, 16, 6, 8]),
    }
    path = save(tmp_path / "net.onnx", DECODER.format(resize=RESIZES[how]), weights=weights)
    model = tuner.load_onnx(path)
    assert "Concat" not in str(model)
    assert_right(
        tuner.compile(model), str(path), {"a": floats(1, 16, 3, 4), "b": floats(1, 8, 6, 8)}
    )


@pytest.mark.parametrize("saves", [True, False])
def test_a_chain_is_fused_only_if_that_is_faster(saves, tmp_path, monkeypatch):
    text = "net (float[n, 8] x) => (y) { a = MatMul (x, u)  b = Relu (a)  y = MatMul (b, v) }"
    path = save(tmp_path / "net.onnx", text, weights={"u": (8, 64), "v": (64, 8)})
    model, profile = tuner.load_onnx(path, {"n": 40}), CompiledModel.profile

    def times(self, feeds, runs):
        rows = profile(self, feeds, runs=1)
        return [x._replace(seconds=2e-3 if "+" in x.name and not saves else 1e-3) for x in rows]

    monkeypatch.setattr(CompiledModel, "profile", times)
    monkeypatch.setattr(chains, "_bytes_between", lambda *_: 1 << 40)
    monkeypatch.setattr(ModelTuning, "search", lambda *_: ([], []))
    with Registry(":memory:") as db, dispatch(db):
        tuner.tune(model, db, trials=1)
        run = tuner.compile(model)
    assert [x.name for x in run.model.layers] == (["a+y"] if saves else ["a", "y"])
    assert (run.plan.kind, run.plan.error) == ("exact", 0)
    assert_right(run, str(path), {"x": floats(40, 8)})
