"""Arithmetic in integers keeps rows apart, shows what is not finite, and never overflows."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tuner
from tests.tuner.frontends.onnx.networks import floats, save
from tuner.reference.compare import relative_error

# A node on x and w, and the shapes of those two.
LAYERS = {
    "product": ("MatMul (x, w)", (3, 5, 70), (70, 19)),
    "transposed product": ("Gemm <transA = 1> (x, w)", (70, 3), (70, 19)),
    "convolution": ("Conv <pads = [1, 0, 1, 2]> (x, w)", (3, 8, 9, 7), (6, 8, 3, 3)),
    "pointwise": ("Conv (x, w)", (3, 24, 5, 7), (10, 24, 1, 1)),
    "groups": ("Conv <group = 2, strides = [2], dilations = [2]> (x, w)", (3, 8, 19), (6, 4, 3)),
    "spreading": (
        "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 1]> (x, w)",
        (3, 8, 5, 4),
        (8, 6, 3, 2),
    ),
}


def one_node(path, node, shape, weights, before=""):
    declared = ", ".join(map(str, shape))
    text = f"net (float[{declared}] {'given' if before else 'x'}) => (y) {{ {before} y = {node} }}"
    return onnx.load(save(path / "m.onnx", text, opset=19, weights=weights))


def in_integers(model):
    return any(t.reducer and t.dtype == "int32" for x in model.layers for t in x.workload.stages)


@pytest.mark.parametrize(
    ("name", "precision", "batch"),
    [
        *((name, "int8", None) for name in LAYERS),
        ("product", "int8", "n"),
        ("convolution", "int8", "n"),
        ("product", "int4", None),
        ("product", "int16", "n"),
        ("transposed product", "int16", None),
        ("pointwise", "int16", "n"),
    ],
)
@pytest.mark.sampled
def test_damage_reaches_just_the_results_that_read_it(name, precision, batch, tmp_path):
    node, shape, filters = LAYERS[name]
    file = one_node(tmp_path, node, (batch or shape[0], *shape[1:]), {"w": filters})
    model, exact = tuner.load_onnx(file, precision=precision), tuner.compile(tuner.load_onnx(file))
    run, x = tuner.compile(model), floats(*shape)
    clean, most = run({"x": x})["y"], {"int16": 3e-4, "int8": 0.02, "int4": 0.15}[precision]
    assert in_integers(model) and 0 < relative_error(clean, exact({"x": x})["y"]) < most
    for value in (np.nan, np.inf, -np.inf, 1e6, -1e36):
        given = x.copy()
        given[(0, 1, *[2] * x.ndim)[: x.ndim] if x.ndim > 2 else (5, 0)] = value
        got, want = run({"x": given})["y"], exact({"x": given})["y"]
        np.testing.assert_array_equal(got[1:], clean[1:])
        np.testing.assert_array_equal(np.isfinite(got), finite := np.isfinite(want))
        assert relative_error(got[0][finite[0]], want[0][finite[0]]) < most


@pytest.mark.parametrize("precision", ["int16", "int8", "int4"])
def test_a_weight_that_is_not_finite_reaches_just_its_column(precision, tmp_path):
    w = floats(64, 4)
    w[3, 1], w[40, 2] = np.nan, np.inf
    file = one_node(tmp_path, "MatMul (x, w)", (2, 64), {"w": w})
    y = tuner.compile(tuner.load_onnx(file, precision=precision))({"x": floats(2, 64)})["y"]
    assert np.isfinite(y).tolist() == [[True, False, False, True]] * 2


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_sixteen_bits_hold_the_largest_sum_at_any_size(size, tmp_path):
    w = floats(5000, 3)
    w[1:, 2] = 0
    file = one_node(tmp_path, "MatMul (x, w)", (3, 5000), {"w": w})
    x = w.T * np.float32(size)  # Each row is parallel to a column.
    y = tuner.compile(tuner.load_onnx(file, precision="int16"))({"x": x})["y"]
    np.testing.assert_allclose(y.diagonal(), (x.astype(float) @ w).diagonal(), rtol=1e-4)


def test_sixteen_bits_leave_a_wider_window_in_floats(tmp_path):
    node, shape, filters = LAYERS["convolution"]
    file = one_node(tmp_path, node, shape, {"w": filters})
    assert not in_integers(tuner.load_onnx(file, precision="int16"))


def test_products_of_one_tensor_share_its_range_and_its_bytes(tmp_path):
    text = "net (float[2, 9, 64] x) => (y, z) { y = MatMul (x, v)  z = MatMul (x, w) }"
    path = save(tmp_path / "m.onnx", text, weights={"v": (64, 16), "w": (64, 32)})
    results = [layer.result for layer in tuner.load_onnx(path, precision="int8").layers]
    assert [x.shape[-1] for x in results] == [3, 64, 16, 32] and results[1].dtype == "uint8"


PAIRS = """narrow = QuantizeLinear (given, xs, xz)
    x = DequantizeLinear (narrow, xs, xz)
    w = DequantizeLinear (codes, ws, wz)
"""
LONG = {
    "MatMul": ((1, 70_000), (70_000, 2)),
    "Conv": ((1, 35_000, 2), (2, 35_000, 2)),
    "ConvTranspose": ((1, 70_000, 1), (70_000, 2, 1)),
}


def quantised(codes, zero=0):
    scales = {"xs": np.float32(1), "ws": np.float32(1)}
    return scales | {"xz": np.uint8(0), "codes": codes, "wz": np.array(zero, codes.dtype)}


@pytest.mark.parametrize("op", LONG)
def test_a_long_sum_does_not_overflow(op, tmp_path):
    shape, filters = LONG[op]
    x, codes = np.full(shape, 255, "f"), np.full(filters, 127, "int8")
    file = one_node(tmp_path, f"{op} (x, w)", shape, quantised(codes), PAIRS)
    y = tuner.compile(tuner.load_onnx(file))({"given": x})["y"]
    np.testing.assert_allclose(y, 255 * 127 * 70_000, rtol=1e-4)
    file = one_node(tmp_path, f"{op} (x, w)", shape, {"w": codes.astype("f")})
    y = tuner.compile(tuner.load_onnx(file, precision="int8"))({"x": x})["y"]
    np.testing.assert_allclose(y, 255 * 127 * 70_000, rtol=1e-4)


def test_a_zero_point_shortens_the_sums_that_fit(tmp_path):
    weights = quantised(np.full((40_000, 2), 127, "int8"), -128)
    file = one_node(tmp_path, "MatMul (x, w)", (1, 40_000), weights, PAIRS)
    y = tuner.compile(tuner.load_onnx(file))({"given": np.full((1, 40_000), 255, "f")})["y"]
    np.testing.assert_allclose(y, 255 * 255 * 40_000, rtol=1e-4)


@pytest.mark.parametrize("name", ["transposed product", "convolution", "spreading"])
def test_a_bias_that_fills_its_integers_does_not_overflow(name, tmp_path):
    node, shape, filters = LAYERS[name]
    bias = np.full(filters[name != "convolution"], 2**31 - 9, "int32")
    bias[0] = 5
    weights = quantised(np.full(filters, 100, "int8")) | {"whole": bias}
    before = PAIRS + "b = DequantizeLinear (whole, ws)"
    file = one_node(tmp_path, node.replace("w)", "w, b)"), shape, weights, before)
    model, feeds = tuner.load_onnx(file), {"given": np.full(shape, 200, "f")}
    (want,) = ReferenceEvaluator(file).run(None, feeds)
    assert in_integers(model)
    np.testing.assert_allclose(tuner.compile(model)(feeds)["y"], want, rtol=1e-6)


@pytest.mark.parametrize("batch", ["n", 0])
def test_an_empty_batch_is_quantised(batch, tmp_path):
    before, empty = "q, s, z = DynamicQuantizeLinear (given)", np.zeros((0, 64), "f")
    weights = {"w": np.ones((64, 5), "int8")}
    file = one_node(tmp_path, "MatMulInteger (q, w, z)", (batch, 64), weights, before)
    assert tuner.compile(tuner.load_onnx(file))({"given": empty})["y"].shape == (0, 5)
    file = one_node(tmp_path, "Conv (x, w)", (batch, 8, 8), {"w": (5, 8, 3)})
    run = tuner.compile(tuner.load_onnx(file, precision="int8"))
    assert run({"x": empty.reshape(0, 8, 8)})["y"].shape == (0, 5, 6)
