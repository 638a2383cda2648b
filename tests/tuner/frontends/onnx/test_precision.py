"""Quantised and 16-bit files, and `precision`, on whole networks."""

import itertools
import logging
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import tuner
from examples import quantized_by_hand
from registry import Registry, dispatch
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx.networks import encoder, floats, residual, save, sentence
from tuner.reference.compare import relative_error

IMAGES = {"image": floats(16, 3, 8, 8)}
TEXT = sentence(3, 11)


def ours(path, feeds, precision=None):
    return list(tuner.compile(tuner.load_onnx(path, precision=precision))(feeds).values())


def theirs(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def static(source, path, **options):
    feeds = iter([IMAGES])
    logging.disable(logging.WARNING)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(source, path, reader, **options)
    logging.disable(logging.NOTSET)
    return path


def integer_layers(model):
    return [x for x in model.layers if x.workload.anchor.dtype == "int32"]


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QInt8", True),
        ("QOperator", "QUInt8", "QUInt8", True),
    ],
)
@pytest.mark.sampled
def test_static_files_compute_in_integers(form, activations, weights, per_channel, tmp_path):
    source = residual(tmp_path / "m.onnx")
    path = static(
        source,
        tmp_path / "q.onnx",
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
    )
    exact = theirs(source, IMAGES)
    error = relative_error(ours(path, IMAGES), exact)
    assert 0 < error <= 1.25 * relative_error(theirs(path, IMAGES), exact)
    assert len(integer_layers(tuner.load_onnx(path))) >= 4


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.parametrize(("network", "feeds"), [(encoder, TEXT), (residual, IMAGES)])
@pytest.mark.sampled
def test_dynamic_files(network, feeds, weights, tmp_path):
    source, path = network(tmp_path / "m.onnx"), tmp_path / "q.onnx"
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantization.quantize_dynamic(
        source, path, weight_type=quantization.QuantType[weights], extra_options=options
    )
    exact = theirs(source, feeds)
    error = relative_error(ours(path, feeds), exact)
    assert 0 < error <= 1.25 * relative_error(theirs(path, feeds), exact)


@pytest.mark.parametrize(("a", "b"), list(itertools.product(("uint8", "int8"), repeat=2)))
@pytest.mark.parametrize("constant", [True, False])
def test_zero_points_are_exact(a, b, constant, tmp_path):
    rng = np.random.default_rng(0)

    def filled(dtype, *shape):
        return rng.integers(0, 256, shape).astype(dtype)

    feeds = {"x": filled(a, 5, 70), "image": filled(a, 2, 6, 7, 9), "zx": filled(a)}
    weights = {"w": filled(b, 70, 19), "zw": filled(b, 19), "f": filled(b, 8, 3, 3, 3)}
    weights |= {"zf": filled(b), "d": filled(b, 6, 1, 3, 3)}
    feeds, weights = (feeds, weights) if constant else (feeds | weights, {})
    declared = ", ".join(f"{x.dtype}{list(x.shape) or ''} {name}" for name, x in feeds.items())
    text = f"""net ({declared}) => (y, z, each) {{
        y = MatMulInteger (x, w, zx, zw)
        z = ConvInteger <pads = [1, 0, 1, 2], group = 2, strides = [1, 2]> (image, f, zx, zf)
        each = ConvInteger <pads = [1, 1, 1, 1], group = 6> (image, d, zx, zf)
    }}"""
    path = save(tmp_path / "m.onnx", text, weights=weights)
    expected = ReferenceEvaluator(onnx.load(path)).run(None, feeds)
    for result, want in zip(ours(path, feeds), expected, strict=True):
        np.testing.assert_array_equal(result, want, strict=True)


# A node on x and w, the shapes of those two, and the axis of w along which its results lie.
BETWEEN_PAIRS = [
    ("Conv <pads = [2, 0, 1, 1], dilations = [1, 2]> (x, w, b)", (2, 5, 7, 9), (6, 5, 3, 2), 0),
    ("Conv <pads = [1, 1], group = 3, strides = [2]> (x, w, b)", (2, 6, 19), (6, 2, 3), 0),
    ('Conv <auto_pad = "SAME_UPPER", group = 3> (x, w, b)', (1, 3, 6, 5), (6, 1, 2, 3), 0),
    ("Conv (x, w)", (1, 4, 3, 3), (6, 4, 1, 1), 1),
    ("ConvTranspose <strides = [2, 2]> (x, w, b)", (1, 4, 3, 5), (4, 6, 2, 3), 1),
    ("Gemm <transB = 1> (x, w, b)", (3, 70), (6, 70), 0),
    ("Gemm <transA = 1, alpha = 0.5> (x, w, b)", (70, 3), (70, 6), 1),
    ("MatMul (x, w)", (2, 3, 70), (70, 70), 1),
    ("MatMul (x, w)", (2, 3, 70), (70, 70), 0),
    ("MatMul (w, x)", (2, 33, 4), (6, 33), 0),
    ("MatMul (x, w)", (2, 3, 9), (2, 9, 5), 0),
    ("Add (x, w)", (2, 3, 9), (3, 9), 1),
    ("Concat <axis = 1> (x, w)", (2, 3), (2, 9), 0),
    ("MaxPool <kernel_shape = [3, 2], pads = [1, 1, 1, 0]> (x)", (1, 3, 6, 5), (1,), 0),
    ("AveragePool <kernel_shape = [3, 2], pads = [1, 1, 1, 0]> (x)", (1, 3, 6, 5), (1,), 0),
]


@pytest.mark.parametrize("seed", range(3 * len(BETWEEN_PAIRS)))
def test_pairs_give_what_they_would_as_written(seed, tmp_path):
    node, x_shape, w_shape, axis = BETWEEN_PAIRS[seed // 3]
    rng = np.random.default_rng(seed)
    a, b, c = (str(x) for x in rng.choice(["int8", "uint8"], 3))
    each = w_shape[axis : axis + 1] if seed % 3 else ()

    def near_middle(dtype, shape, spread):
        return np.array(rng.integers(-spread, spread + 1, shape) + 128 * (dtype == "uint8"), dtype)

    weights = {
        "codes": near_middle(b, w_shape, 127),
        "ws": np.array(rng.uniform(1e-3, 4e-3, each), "f"),
        "wz": near_middle(b, each, 30 * (seed % 3 != 1)),
        "xs": np.float32(0.02),
        "xz": near_middle(a, (), 60),
        "ys": np.float32(0.03),
        "yz": near_middle(c, (), 20),
        "whole": rng.integers(-5000, 5000, 6, "int32"),
    }
    weights["bs"] = weights["ws"] * weights["xs"] * np.float32(1 + seed % 2)
    text = f"""net (float{list(x_shape)} given) => (y) {{
        narrow = QuantizeLinear (given, xs, xz)
        x = DequantizeLinear (narrow, xs, xz)
        w = DequantizeLinear <axis = {axis}> (codes, ws, wz)
        {"b = DequantizeLinear <axis = 0> (whole, bs)" if "b)" in node else ""}
        real = {node}
        y = QuantizeLinear (real, ys, yz)
    }}"""
    path, feeds = (
        save(tmp_path / "m.onnx", text, opset=19, weights=weights),
        {"given": floats(*x_shape)},
    )
    (result,), (expected,) = ours(path, feeds), ReferenceEvaluator(onnx.load(path)).run(None, feeds)
    assert result.dtype == expected.dtype and len(np.unique(expected)) > 5
    off = np.abs(result.astype(int) - expected)
    assert off.max() <= 1 and off.mean() < 0.1


@pytest.mark.parametrize(
    ("attributes", "sizes", "taps", "precision"),
    [
        ("strides = [2, 2]", (5, 7), (2, 2), "int8"),
        ("strides = [2, 3], pads = [1, 0, 3, 1], output_padding = [1, 2]", (5, 7), (3, 2), None),
        ("strides = [2, 1], dilations = [3, 2], pads = [4, 0, 0, 1]", (5, 4), (3, 2), None),
        ("strides = [4], pads = [2, 2]", (9,), (8,), "int8"),
    ],
)
@pytest.mark.sampled
def test_transposed_convolutions_compute_in_integers(attributes, sizes, taps, precision, tmp_path):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-127, 128, (9, 6, *taps), "int8"), np.arange(1, 7, dtype="f")
    codes[0] = 127  # So that `precision` finds these scales, and the next line does so for x.
    x = rng.integers(-70, 186, (2, 9, *sizes)).astype("f")
    x.reshape(2, -1)[:, :2] = -70, 185
    weights = {"codes": codes, "ws": scales, "xs": np.float32(1), "xz": np.uint8(70)}
    pairs = """narrow = QuantizeLinear (given, xs, xz)
        x = DequantizeLinear (narrow, xs, xz)
        w = DequantizeLinear <axis = 1> (codes, ws)"""
    if precision:
        weights = {"w": codes * scales.reshape(6, *[1] * len(taps))}
        pairs = "x = Identity (given)"
    declared = ", ".join(["n", "9", *map(str, sizes[:-1]), "width"])
    text = f"""net (float[{declared}] given) => (y) {{
        {pairs}
        y = ConvTranspose <{attributes}> (x, w, b)
    }}"""
    path = save(tmp_path / "m.onnx", text, weights=weights | {"b": floats(6)})
    (expected,) = theirs(path, {"given": x})
    for dims in ({}, {"n": 2, "width": sizes[-1]}):
        model = tuner.load_onnx(path, dims, precision)
        assert integer_layers(model)
        np.testing.assert_allclose(tuner.compile(model)({"given": x})["y"], expected, atol=0.5)


def test_four_bit_constants_in_blocks(tmp_path):
    text = """net (float[n, 64] x) => (y) {
        w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales)
        y = MatMul (x, w)
    }"""
    scales, codes = floats(2, 32), np.random.default_rng(0).integers(-8, 8, (64, 32))
    model = onnx.load(save(tmp_path / "m.onnx", text, opset=21, weights={"scales": scales}))
    model.graph.initializer.append(helper.make_tensor("codes", TensorProto.INT4, [64, 32], codes))
    (result,) = ours(model, {"x": (x := floats(3, 64))})
    np.testing.assert_allclose(result, x @ (codes * scales.repeat(32, 0)), atol=1e-4)
    inputs = tuner.load_onnx(model).layers[-1].workload.inputs
    assert [np.prod(t.shape) for t in inputs if t.dtype == "uint8"] == [64 * 32 // 2]


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_float16_file(keep_io_types, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source = residual(tmp_path / "m.onnx")
    model = convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types)
    dtype = "float32" if keep_io_types else "float16"
    (result,) = ours(model, {"image": IMAGES["image"].astype(dtype)})
    assert result.dtype == dtype
    assert 0 < relative_error(result, theirs(source, IMAGES)) < 2e-3
    weights = [t for x in tuner.load_onnx(model).layers for t in x.workload.inputs if t.constant]
    assert {t.dtype for t in weights if np.prod(t.shape) > 5000} == {"float16"}


@pytest.mark.parametrize(("precision", "most"), [("bfloat16", 0.01), ("int8", 0.04), ("int4", 0.2)])
@pytest.mark.parametrize(("network", "feeds"), [(encoder, TEXT), (residual, IMAGES)])
@pytest.mark.sampled
def test_precision_lowers_a_float32_file(network, feeds, precision, most, tmp_path):
    path = network(tmp_path / "m.onnx")
    with Registry(":memory:") as db:
        model = tuner.load_onnx(path, precision=precision)
        sizes = dict.fromkeys(model.dims, (3,))
        products = [x for x in model.tasks if x.workload.anchor.reducer == "sum"][-2:]
        assert not any(
            x.error or x.failures for x in tuner.tune(products, db, trials=2, dims=sizes)
        )
        with dispatch(db):
            run = tuner.compile(model)
    results = list(run(feeds).values())
    assert 1e-4 < relative_error(results, theirs(path, feeds)) < most
    run.save(tmp_path / "m.tunebook")
    np.testing.assert_array_equal(*tuner.load(tmp_path / "m.tunebook")(feeds).values(), results[0])


def test_sixteen_bits_tune_and_are_saved(tmp_path):
    model = tuner.load_onnx(path := encoder(tmp_path / "m.onnx"), precision="int16")
    with Registry(":memory:") as db:
        last = [x for x in model.tasks if x.workload.anchor.dtype == "int32"][-1]
        (result,) = tuner.tune([last], db, trials=3, dims=dict.fromkeys(model.dims, (3,)))
        assert not result.error and not result.failures
        with dispatch(db):
            tuner.compile(model).save(tmp_path / "m.tunebook")
    results = list(tuner.load(tmp_path / "m.tunebook")(TEXT).values())
    assert 1e-6 < relative_error(results, theirs(path, TEXT)) < 1e-3


def test_an_unknown_precision(tmp_path):
    with pytest.raises(ArgumentError, match=r"'bfloat16', 'int8', 'int4'.*not 'fp8'"):
        tuner.load_onnx(residual(tmp_path / "m.onnx"), precision="fp8")


def test_the_example_of_tensorising_by_hand(capsys):
    quantized_by_hand.main()
    printed = capsys.readouterr().out
    assert "manual" in printed and "tensorize" in printed
