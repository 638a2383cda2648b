"""Rows that no output depends on are not computed, and the outputs stay as they were."""

import io
import warnings

import numpy as np
import pytest

import tuner
from registry.errors import ArgumentError
from tuner.graph.passes.padding.trim import trimming

torch = pytest.importorskip("torch")
F = torch.nn.functional
WIDTH, HEADS = 16, 2
MASKS = {
    "none": ["111111", "111111", "111111"],
    "right": ["111000", "111111", "100000"],
    "left": ["001111", "000001", "111110"],
    "holes": ["101100", "010010", "111101"],
    "an empty row": ["110000", "000000", "011100"],
}


def added(q, k, v, mask):
    scores = q @ k.transpose(-1, -2) / 3 + (1.0 - mask[:, None, None]) * -10000.0
    return scores.softmax(-1) @ v


def filled(q, k, v, mask):
    return (q @ k.transpose(-1, -2)).masked_fill(mask[:, None, None] == 0, -1e30).softmax(-1) @ v


def causal(q, k, v, mask):
    shown = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril() & (mask[:, None, None] > 0)
    return F.scaled_dot_product_attention(q, k, v, shown)


def biased(q, k, v, mask):
    places = torch.arange(q.shape[2])
    bias = torch.sin(places[:, None] * 0.7 + places * places * 0.3)
    return (q @ k.transpose(-1, -2) + bias + (mask[:, None, None] - 1.0) * 1e9).softmax(-1) @ v


def unmasked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v)


POOLS = {
    "mean": lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1e-9),
    "max": lambda x, m: x.masked_fill(m[..., None] == 0, -1e9).amax(1),
    "first": lambda x, m: x[:, 0],
    "last": lambda x, m: x[:, -1],
    "plain mean": lambda x, m: x.mean(1),
    "all": lambda x, m: x,
}


class Encoder(torch.nn.Module):
    def __init__(self, attend, pool):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.pool, self.embed = attend, POOLS[pool], torch.nn.Embedding(9, WIDTH)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for *inner, out in (self.layers[:4], self.layers[4:]):
            q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in inner)
            mixed = self.attend(q, k, v, mask).transpose(1, 2).flatten(2)
            x = F.layer_norm(x + out(mixed), [WIDTH])
        return self.pool(x, mask)


def batch(rows):
    mask = torch.tensor([[float(x) for x in row] for row in rows])
    return torch.randint(9, mask.shape, generator=torch.Generator().manual_seed(1)), mask


def imported(module, way, **options):
    example = batch(MASKS["none"])
    if way == "onnx":
        axes = {name: {0: "b", 1: "s"} for name in ("ids", "mask")}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                *(module, example, file := io.BytesIO()),
                input_names=["ids", "mask"],
                output_names=["output"],
                dynamic_axes=axes,
                dynamo=False,
            )
        return tuner.load_onnx(file.getvalue(), **options)
    sizes = {0: torch.export.Dim("b"), 1: torch.export.Dim("s")}
    return tuner.from_torch(module, example, [sizes] * 2 if way == "dynamic" else None, **options)


def assert_as_eager(run, module, ids, mask, only=lambda x: x):
    got, want = run({"ids": ids.numpy(), "mask": mask.numpy()})["output"], module(ids, mask)
    np.testing.assert_allclose(only(got), only(want.detach().numpy()), atol=2e-5)
    return got


@pytest.mark.parametrize(
    ("attend", "pool", "way"),
    [
        (added, "mean", "onnx"),
        (filled, "first", "onnx"),
        (causal, "last", "dynamic"),
        (biased, "mean", "fixed"),
        (added, "max", "fixed"),
    ],
)
@pytest.mark.sampled
def test_padding_is_left_out_and_every_mask_gives_eagers_result(attend, pool, way, tmp_path):
    model = imported(module := Encoder(attend, pool), way)
    assert sum(bool(part.trimmed) for part in trimming(model).parts) >= 8
    tuner.compile(model).save(tmp_path / "saved")
    run = tuner.load(tmp_path / "saved")
    for rows in MASKS.values():
        assert_as_eager(run, module, *batch(rows))
    ids, mask = batch(MASKS["right"])
    assert_as_eager(run, module, ids, torch.where(mask == 0, 0.9999, mask))  # No plain padding
    if way != "fixed":
        assert_as_eager(run, module, *batch(["1" * n + "0" * (40 - n) for n in (33, 2, 17, 40, 9)]))
        assert_as_eager(run, module, *batch(["0110"]))
    rows = run.profile({"ids": ids.numpy(), "mask": mask.numpy()}, runs=1)
    assert [row.name for row in rows] == [layer.name for layer in model.layers]


def test_a_padded_token_is_never_read():
    module = Encoder(added, "mean")
    ids, mask = batch(MASKS["left"])
    want = module(ids := torch.where(mask == 0, 0, ids % 8 + 1), mask).detach()
    module.embed.weight.data[0] = np.nan
    got = tuner.compile(imported(module, "onnx"))({"ids": ids.numpy(), "mask": mask.numpy()})
    np.testing.assert_allclose(got["output"], want, atol=2e-5)


@pytest.mark.parametrize(
    ("attend", "pool"), [(added, "all"), (added, "plain mean"), (unmasked, "all")]
)
def test_tokens_that_an_output_depends_on_stay(attend, pool):
    assert trimming(imported(Encoder(attend, pool), "onnx")) is None


def test_only_what_follows_unmasked_attention_does_without_the_padding():
    model = imported(module := Encoder(unmasked, "mean"), "onnx")
    assert sum(bool(part.trimmed and part.is_own) for part in trimming(model).parts) <= 4
    assert_as_eager(tuner.compile(model), module, *batch(MASKS["holes"]))


@pytest.mark.parametrize("way", ["onnx", "compile"])
@pytest.mark.sampled
def test_skip_padding_allows_zeros_at_padded_positions(way):
    module = Encoder(added, "all")
    if way == "compile":
        fast = torch.no_grad()(
            torch.compile(module, backend="tunebook", options={"skip_padding": True})
        )

        def run(feeds):
            return {"output": fast(*map(torch.from_numpy, feeds.values())).numpy()}
    else:
        run = tuner.compile(imported(module, way, skip_padding=True))
    for name, rows in MASKS.items():
        ids, mask = batch(rows)
        got = assert_as_eager(run, module, ids, mask, only=lambda x: x[mask.numpy() > 0])  # noqa: B023
        if name in ("right", "left"):
            assert not got[mask.numpy() == 0].any()


@pytest.mark.parametrize("pool", ["first", "last"])
@pytest.mark.sampled
def test_the_last_layer_computes_only_the_token_that_is_read(pool):
    model = imported(module := Encoder(unmasked, pool), "dynamic")
    shapes = [layer.workload.outputs[0].shape for layer in model.layers]
    assert [len({*map(str, shape)} & {"s"}) for shape in shapes[-3:]] == [0, 0, 0]
    for rows in (["1"], ["1" * 19] * 2):
        assert_as_eager(tuner.compile(model), module, *batch(rows))


def test_outputs_picks_what_is_computed():
    class Two(torch.nn.Module):
        def forward(self, x):
            return {"sum": x.sum(1), "product": x @ x.T}

    x = torch.ones(3, 4)
    model = tuner.from_torch(Two(), x, outputs=["sum"])
    assert (list(model.outputs), len(model.layers)) == (["sum"], 1)
    assert tuner.compile(model)({"x": x})["sum"].tolist() == [4, 4, 4]
    for wrong, words in [(["total"], "there are sum, product"), ("sum", "a list"), ([], "a list")]:
        with pytest.raises(ArgumentError, match=words):
            tuner.from_torch(Two(), x, outputs=wrong)
