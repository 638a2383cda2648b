"""What ONNX's node cases leave out: old opsets, dynamic sizes, random numbers and small types."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tuner
from registry import Workload
from registry.errors import ModelError
from tests.tuner.frontends.onnx.networks import floats, save
from tuner.frontends.onnx.node import SMALL_DTYPES
from tuner.kernel.roles import typical_sizes

IMAGE = "(float[2, 3, 7, 6] x) => (y)"
BOXES = np.float32([[0, 0, 5, 6], [1.5, 2, 2.5, 3], [-3, -2, 20, 9], [4, 4, 4, 4]])
WEIGHTS = {
    "doubling": np.float32([1, 1, 2, 1.5]),
    "shrinking": np.float32([1, 1, 0.6, 0.4]),
    "thirds": np.float32([1, 1, 1 / 3]),
    "grid": floats(2, 4, 5, 2) * 1.5,
    "boxes": BOXES,
    "images": [0, 1, 1, 0],
    "least": np.float32(0.2),
    "hop": 5,
    "window": np.hanning(20).astype("float32"),
    "w": (4, 3, 2, 3),
    "offsets": floats(2, 36, 6, 2),
    "sizes": [4, 5],
    "kernel": [2, 2],
}


@pytest.fixture
def file(tmp_path):
    def write(text, opset=21):
        used = {name: x for name, x in WEIGHTS.items() if f" {name}" in text.replace("(", " ")}
        return save(tmp_path / "m.onnx", f"net {text}", opset=opset, weights=used)

    return write


def assert_as_onnx_runtime(path, *shapes):
    run, peer = tuner.compile(tuner.load_onnx(path)), onnxruntime.InferenceSession(path)
    for shape in shapes:
        (expected,) = peer.run(None, feeds := {"x": floats(*shape)})
        np.testing.assert_allclose(run(feeds)["y"], expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Clip <min = -0.5> (x)"),
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
        (7, "y = Softmax <axis = 2> (x)"),
        (8, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 3.0> (x)"),
        (9, "y = Slice <starts = [1, -4], ends = [9, -1], axes = [1, 3]> (x)"),
        (9, 'y = Upsample <mode = "linear"> (x, doubling)'),
        (10, "y = Resize (x, shrinking)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (13, "y = ReduceProd <axes = [1, 3]> (x)"),
    ],
)
@pytest.mark.sampled
def test_older_meanings(opset, body, file):
    assert_as_onnx_runtime(file(f"{IMAGE} {{ {body} }}", opset), (2, 3, 7, 6))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (16, 'y = GridSample <mode = "bicubic", padding_mode = "reflection"> (x, grid)'),
        (16, 'y = GridSample <mode = "bicubic", padding_mode = "border"> (x, grid)'),
        (16, 'y = GridSample <padding_mode = "reflection", align_corners = 1> (x, grid)'),
        (16, "y = RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)"),
        (16, 'y = RoiAlign <mode = "max", output_height = 2> (x, boxes, images)'),
        (16, "y = RoiAlign <sampling_ratio = 5> (x, boxes, images)"),
        (18, 'y = Resize <mode = "cubic", antialias = 1, exclude_outside = 1> (x, "", shrinking)'),
        (18, "y = LpPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0]> (x)"),
        (19, "y = DeformConv <offset_group = 3, strides = [1, 2]> (x, w, offsets)"),
    ],
)
@pytest.mark.slow
def test_rarer_forms(opset, body, file):
    test_older_meanings(opset, body, file)


@pytest.mark.parametrize(
    ("shape", "body", "sizes"),
    [
        ("1, n, 1", "y = STFT (x, hop, window)", [(1, 20, 1), (1, 53, 1)]),
        ("2, n, 2", "y = DFT <inverse = 1> (x)", [(2, 1, 2), (2, 12, 2)]),
        ("1, 2, n", 'y = Resize <mode = "linear"> (x, "", thirds)', [(1, 2, 3), (1, 2, 302)]),
        ("n, 8, 12", "y = Col2Im (x, sizes, kernel)", [(3, 8, 12)]),
        ("2, 3, n, 4", "y = MeanVarianceNormalization (x)", [(2, 3, 5, 4)]),
    ],
)
@pytest.mark.slow
def test_dynamic_sizes(shape, body, sizes, file):
    assert_as_onnx_runtime(file(f"(float[{shape}] x) => (y) {{ {body} }}"), *sizes)


def test_pads_from_data_are_no_copy_at_the_typical_sizes(file):
    """A copy's schedule joins the axes, and then every lane of a pad divides by dynamic sizes."""
    model = tuner.load_onnx(file("(float[10, 7, 3] x, int64[6] pads) => (y) { y = Pad (x, pads) }"))
    pad = model.layers[-1].workload
    assert all(pad.bind(**x).outputs[0].shape != (10, 7, 3) for x in typical_sizes(pad))


def test_a_long_fourier_transform_is_factored(file):
    model = tuner.load_onnx(file("(float[2, 1200, 1] x) => (y) { y = DFT <onesided = 1> (x) }"))
    assert model.footprint < 1200**2 // 10
    x = floats(2, 1200, 1)
    spectrum = tuner.compile(model)({"x": x})["y"].view(np.complex64)
    np.testing.assert_allclose(spectrum, np.fft.rfft(x, axis=1), atol=1e-4)


def test_a_body_takes_no_attribute_that_its_schema_lacks(file):
    with pytest.raises(ModelError, match="Shrink: this operator is not supported"):
        tuner.load_onnx(file(f"{IMAGE} {{ y = Shrink <odd = 1> (x) }}"))


def test_bodies_of_one_operator_share_no_values(file):
    body = "a = Shrink <lambd = 0.2> (x)  y = Shrink <bias = 0.3> (a)"
    assert_as_onnx_runtime(file(f"{IMAGE} {{ {body} }}"), (2, 3, 7, 6))


def test_random_numbers_are_new_in_each_call_and_follow_their_seed(file, tmp_path):
    path = file("""(float[n, 100] x) => (normal, uniform, hits) {
        chances = Clip (x, least, least)
        hits = Bernoulli (chances)
        normal = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        uniform = RandomUniform <shape = [20000], low = -1.0, seed = 7.0> ()
    }""")
    run, feeds = tuner.compile(tuner.load_onnx(path)), {"x": floats(200, 100)}
    run.save(tmp_path / "m.tunebook")
    first, second, other = run(feeds), run(feeds), tuner.load(tmp_path / "m.tunebook")(feeds)
    np.testing.assert_array_equal(other["uniform"], first["uniform"])
    normal, uniform = first["normal"].ravel(), first["uniform"]
    draws = [x.ravel() for x in (*first.values(), *second.values(), other["normal"])]
    assert abs(np.corrcoef([*draws, np.roll(normal, 1)]) - np.eye(8)).max() < 0.06
    np.testing.assert_allclose(np.quantile(normal, [0.1587, 0.5, 0.8413]), [1, 3, 5], atol=0.15)
    assert 0.18 < first["hits"].mean() < 0.22
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, -0.5, 1], atol=0.03)


def test_the_workloads_of_random_numbers_can_be_stored(file):
    """Their literals have all 64 bits."""
    for task in tuner.load_onnx(file("(float[4] x) => (y) { y = RandomNormalLike (x) }")):
        assert Workload.from_json(task.workload.to_json()) == task.workload


def test_random_numbers_are_refused_on_a_gpu(file):
    model = tuner.load_onnx(file("(float[4] x) => (y) { y = RandomNormalLike (x) }"))
    with pytest.raises(ModelError, match="only a CPU"):
        tuner.compile(model, "cuda -arch=sm_80")


@pytest.mark.parametrize("code", [code for code, name in SMALL_DTYPES.items() if "e8" not in name])
@pytest.mark.sampled
def test_small_types_round_at_every_boundary(code, tmp_path):
    dtype, is_float = SMALL_DTYPES[code], "float" in SMALL_DTYPES[code]
    bits = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype).bits
    every = np.arange(1 << bits, dtype=np.uint8).view(dtype)
    x = np.unique(every.astype("float32"))
    if is_float:
        x = (x[1:] + x[:-1]) / 2
        x = np.concatenate([x, *(np.nextafter(x, end) for end in (-1e9, 1e9)), x * 1.1], dtype="f")
        x = x[~np.isnan(x)]
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["x"], ["narrow"], to=code, saturate=0),
            helper.make_node("Cast", ["given"], ["wide"], to=onnx.TensorProto.FLOAT),
        ],
        "casts",
        [
            helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape),
            helper.make_tensor_value_info("given", code, every.shape),
        ],
        [helper.make_empty_tensor_value_info(name) for name in ("narrow", "wide")],
    )
    tuner.compile(tuner.load_onnx(helper.make_model(graph))).save(tmp_path / "m.tunebook")
    narrow, wide = tuner.load(tmp_path / "m.tunebook")({"x": x, "given": every}).values()
    np.testing.assert_array_equal(wide, every.astype("float32"), strict=True)
    assert narrow.dtype == dtype
    np.testing.assert_array_equal(narrow.astype("float32"), x.astype(dtype).astype("float32"))
