"""Recurrent layers against ONNX Runtime, in the forms that ONNX's own cases leave out."""

import numpy as np
import onnxruntime
import pytest

import tuner
from registry.errors import ModelError
from tests.tuner.frontends.onnx.networks import assert_right, floats, save

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = 'direction = "bidirectional"'


def layer(path, op, attributes, sizes="length, batch"):
    sides, hidden = 1 + (BOTH in attributes), 12
    width, is_lstm = GATES[op] * hidden, op == "LSTM"
    weights = {"w": (sides, width, 5), "r": (sides, width, hidden), "b": (sides, 2 * width)}
    outputs, batch = "y, last" + ", cell" * is_lstm, sizes.split(",")[1]
    text = f"""net (float[{sizes}, 5] x, int32[{batch}] lengths, float[{sides}, {batch}, 12] h)
        => ({outputs}) {{
        {outputs} = {op} <hidden_size = 12, {attributes}>
            (x, w, r, b, lengths, h{", h, p" * is_lstm})
    }}"""
    return save(
        path, text, weights=weights | ({"p": (sides, 3 * hidden)} if is_lstm else {})
    ), sides


@pytest.mark.parametrize(
    ("op", "attributes", "sizes"),
    [
        ("LSTM", BOTH, "6, 3"),
        ("LSTM", 'input_forget = 1, direction = "reverse"', "6, 3"),
        ("GRU", "linear_before_reset = 1, clip = 0.4", "length, batch"),
        (
            "GRU",
            'activations = ["HardSigmoid", "Softsign"], activation_alpha = [0.3]',
            "6, 3",
        ),
        ("RNN", BOTH + ', activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]', "6, 3"),
    ],
)
@pytest.mark.sampled
def test_layers_agree_with_onnx_runtime(op, attributes, sizes, tmp_path):
    path, sides = layer(tmp_path / "m.onnx", op, attributes, sizes)
    run, peer = tuner.compile(tuner.load_onnx(path)), onnxruntime.InferenceSession(path)
    for length, batch in [(6, 3), *[(1, 1), (4, 9)] * ("batch" in sizes)]:
        lengths = np.array([length, 0, *range(1, batch)], "int32")[:batch] % (length + 1)
        feeds = {"x": floats(length, batch, 5), "lengths": lengths, "h": floats(sides, batch, 12)}
        for got, want in zip(run(feeds).values(), peer.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)


def test_a_layer_is_one_product_for_all_steps_and_a_scan(tmp_path):
    model = tuner.load_onnx(layer(tmp_path / "m.onnx", "LSTM", 'direction = "forward"')[0])
    product, scan = (x.workload for x in model.layers if x.workload.anchor.reducer == "sum")
    assert not any(stage.states for stage in product.stages)
    assert scan.anchor.states and scan.anchor.extents[1:] == (4, 12, 12)


@pytest.mark.slow
def test_a_layer_that_is_large_enough_for_threads(tmp_path):
    text = "net (float[3, n, 8] x) => (y) { y = LSTM <hidden_size = 200> (x, w, r) }"
    path = save(tmp_path / "m.onnx", text, weights={"w": (1, 800, 8), "r": (1, 800, 200)})
    run = tuner.compile(tuner.load_onnx(path), "cpu -threads=3")
    for batch in (1, 5, 40):
        assert_right(run, path, {"x": floats(3, batch, 8)})


def test_an_unknown_activation_is_named(tmp_path):
    with pytest.raises(ModelError, match="activation 'Cube'"):
        tuner.load_onnx(layer(tmp_path / "m.onnx", "RNN", 'activations = ["Cube"]')[0])
