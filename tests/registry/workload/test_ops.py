"""Each operator, through the reference, against a NumPy implementation that shares no code."""

import math

import numpy as np
import pytest

from registry.errors import WorkloadError
from registry.workload import Workload
from registry.workload.scalar.expr import Load, loads
from tuner.reference.interpreter import evaluate


def windows(x, kernel, stride, padding, dilation, fill=0):
    """For each tap of the kernel, the strided slice of the padded x that it meets."""
    pads = [p if isinstance(p, tuple) else (p, p) for p in padding]
    x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    for tap in np.ndindex(*kernel):
        spans = zip(tap, x.shape[2:], kernel, stride, dilation, strict=True)
        yield tap, x[:, :, *(slice(t * d, n - (k - 1 - t) * d, s) for t, n, k, s, d in spans)]


def conv(x, w, stride, padding, dilation, groups=1):
    parts = [
        sum(
            np.einsum("nc...,oc->no...", view, weights[:, :, *tap])
            for tap, view in windows(channels, w.shape[2:], stride, padding, dilation)
        )
        for channels, weights in zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    ]
    return np.concatenate(parts, axis=1)


def conv_transpose(x, w, stride, padding, extra):
    (sy, sx), (py, px), (h, v) = stride, padding, x.shape[2:]
    rows, columns = (h - 1) * sy + w.shape[2] + extra[0], (v - 1) * sx + w.shape[3] + extra[1]
    out = np.zeros((len(x), w.shape[1], rows, columns))
    for i, j in np.ndindex(h, v):
        patch = np.einsum("nc,coyx->noyx", x[:, :, i, j], w)
        out[:, :, i * sy : i * sy + w.shape[2], j * sx : j * sx + w.shape[3]] += patch
    return out[:, :, py : rows - py, px : columns - px]


def pool(reduce, x, kernel, stride, padding, fill):
    return reduce([view for _, view in windows(x, kernel, stride, padding, (1, 1), fill)], axis=0)


def channels_last(function):
    return lambda x, *rest: np.moveaxis(function(np.moveaxis(x, -1, 1), *rest), 1, -1)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def layer_norm(x, w, b, eps=1e-5):
    axes = tuple(range(-w.ndim, 0))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) * w + b


def attention(q, k, v, mask=0.0, scale=0.5):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    return softmax(np.einsum("bhid,bhjd->bhij", q, k) * scale + mask, -1) @ v


def einsum_case(equation, operands):
    return f"einsum('{equation}', {operands})", lambda *xs: np.einsum(equation, *xs)


CASES = [
    ("matmul(f64[3,4], f64[4,5])", np.matmul),
    ("matmul(f64[2,1,3,4], f64[5,4,2])", np.matmul),
    ("matmul(f64[4], f64[2,4,5])", np.matmul),
    ("matmul(f64[2,3,4], f64[4])", np.matmul),
    ("matmul(f64[4], f64[4])", np.matmul),
    ("matmul(f64[0,4], f64[4,5])", np.matmul),
    ("matmul(f64[3,0], f64[0,5])", np.matmul),
    ("dense(f64[2,3,4], f64[5,4])", lambda x, w: x @ w.T),
    ("dense(f64[4], f64[5,4])", lambda x, w: x @ w.T),
    ("dense(u8[3,70], i8[5,70])", lambda x, w: x.astype("i4") @ w.astype("i4").T),
    ("matmul(i64[3,7], i64[7,2])", np.matmul),
    ("matmul(i32[3,7], i32[7,2])", np.matmul),
    einsum_case("bhqd,bhkd->bhqk", "f64[2,3,4,5], f64[2,3,6,5]"),
    einsum_case("ij,jk,kl", "f64[2,3], f64[3,4], f64[4,5]"),
    einsum_case("...ij, ...kj -> ...ik", "f64[2,1,3,4], f64[5,6,4]"),
    einsum_case("ij,ij->i", "f64[3,1], f64[3,4]"),
    einsum_case("ii", "f64[3,3]"),
    einsum_case("ii->i", "f64[3,3]"),
    einsum_case("ba", "f64[2,3]"),
    einsum_case("i,j->ij", "f64[2], f64[3]"),
    ("conv1d(f64[2,3,11], f64[4,3,3], 2, 2, 3)", lambda x, w: conv(x, w, [2], [2], [3])),
    (
        "conv1d(f64[2,9,3], f64[4,3,2], layout='NWC')",
        channels_last(lambda x, w: conv(x, w, [1], [0], [1])),
    ),
    (
        "conv2d(f64[2,6,9,8], f64[4,3,3,2], (2,1), (1,2), (1,2), groups=2)",
        lambda x, w: conv(x, w, (2, 1), (1, 2), (1, 2), 2),
    ),
    (
        "conv2d(f64[1,3,6,7], f64[6,1,3,3], 2, ((0,1),(2,0)), groups=3)",
        lambda x, w: conv(x, w, (2, 2), ((0, 1), (2, 0)), (1, 1), 3),
    ),
    (
        "conv2d(f64[2,7,6,4], f64[6,2,3,3], padding=1, groups=2, layout='NHWC')",
        channels_last(lambda x, w: conv(x, w, (1, 1), (1, 1), (1, 1), 2)),
    ),
    (
        "conv2d(u8[1,3,5,5], i8[2,3,3,3], padding=1)",
        lambda x, w: conv(x.astype("i4"), w.astype("i4"), (1, 1), (1, 1), (1, 1)),
    ),
    (
        "conv3d(f64[1,2,5,6,4], f64[3,2,2,3,1], (1,2,1), 1)",
        lambda x, w: conv(x, w, (1, 2, 1), (1, 1, 1), (1, 1, 1)),
    ),
    (
        "conv2d_transpose(f64[2,3,4,5], f64[3,2,3,2], (2,3), (1,2), (1,2))",
        lambda x, w: conv_transpose(x, w, (2, 3), (1, 2), (1, 2)),
    ),
    (
        "conv2d_transpose(f64[1,4,3,2], f64[2,5,3,3], layout='NHWC')",
        channels_last(lambda x, w: conv_transpose(x, w, (1, 1), (0, 0), (0, 0))),
    ),
    ("max_pool2d(f64[2,3,7,8], 3, 2, 1)", lambda x: pool(np.max, x, (3, 3), (2, 2), (1, 1), -99)),
    ("max_pool2d(i8[1,2,5,5], 2, 1, 1)", lambda x: pool(np.max, x, (2, 2), (1, 1), (1, 1), -128)),
    ("avg_pool2d(f64[2,3,7,8], 3, 2, 1)", lambda x: pool(np.mean, x, (3, 3), (2, 2), (1, 1), 0)),
    (
        "avg_pool2d(f64[1,5,7,2], (2,3), layout='NHWC')",
        channels_last(lambda x: pool(np.mean, x, (2, 3), (2, 3), (0, 0), 0)),
    ),
    ("softmax(f64[3,5])", lambda x: softmax(x, -1)),
    ("softmax(f64[3,5,2], axis=1)", lambda x: softmax(x, 1)),
    ("softmax(f64[3,5] + 1000)", lambda x: softmax(x, -1)),
    ("layer_norm(f64[2,3,8], f64[8], f64[8])", layer_norm),
    ("layer_norm(f64[2,3,4], f64[3,4], f64[3,4], 0.1)", lambda *xs: layer_norm(*xs, 0.1)),
    ("relu(i8[9])", lambda x: np.maximum(x, 0)),
    ("gelu(f64[9])", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))),
    ("sigmoid(f64[9])", lambda x: 1 / (1 + np.exp(-x))),
    ("sigmoid(u8[99])", lambda x: 1 / (1 + np.exp(-x.astype(float)))),
    ("tanh(f64[9]) + sqrt(exp(f64[()]))", lambda x, y: np.tanh(x) + np.exp(y / 2)),
    ("clip(f64[9], -0.5, 0.25)", lambda x: np.clip(x, -0.5, 0.25)),
    ("clip(f64[2,9], max=f64[9])", np.minimum),
    ("clip(f64[9], 0)", lambda x: np.maximum(x, 0)),
    ("sum(f64[3,4,5])", np.sum),
    ("sum(f64[3,4,5], (-1,0), keepdims=True)", lambda x: x.sum((0, 2), keepdims=True)),
    ("sum(u8[3,40], 1)", lambda x: x.sum(1, dtype="i4")),
    ("sum(f64[3,0], 1)", lambda x: x.sum(1)),
    ("sum(f64[()])", np.sum),
    ("mean(f64[3,4,5], 1)", lambda x: x.mean(1)),
    ("mean(i32[3,4])", np.mean),
    ("max(f64[3,4] - 9, 0, True)", lambda x: x.max(0, keepdims=True) - 9),
    ("transpose(f64[2,3,4])", np.transpose),
    ("transpose(f64[2,3,4], (1,-1,0))", lambda x: x.transpose(1, 2, 0)),
    ("reshape(f64[2,3,4], (4,-1))", lambda x: x.reshape(4, 6)),
    ("reshape(f64[1,1], ())", lambda x: x.reshape(())),
    ("reshape(f64[2,0,4], (-1,8))", lambda x: x.reshape(0, 8)),
    ("cast(f64[9] * 9, i32)", lambda x: (x * 9).astype("i4")),
    ("cast(i32[9], 'uint8')", lambda x: x.astype("u1")),
    ("take(f64[2,128,3], i8[4,5], axis=1)", lambda x, i: np.take(x, i, 1)),
    ("take(f64[16,16], u8[7])", np.take),
    ("silu(f64[9]) + log(exp(f64[9]))", lambda x, y: x / (1 + np.exp(-x)) + y),
    ("(x := f64[9]) * x - f64[9]", lambda x, y: x * x - y),
    ("min(i8[3,4,5], (0,2))", lambda x: x.min((0, 2))),
    ("argmax(f64[3,4,5], 1)", lambda x: x.argmax(1)),
    ("argmax(u8[3,900], -1, keepdims=True)", lambda x: x.argmax(1, keepdims=True)),
    ("argmin(f64[3,4], keepdims=True)", lambda x: x.argmin(keepdims=True)),
    ("argmin(f64[()])", np.argmin),
    ("concat([f64[2,3], f64[2,0], f64[2,1], f64[2,4]], -1)", lambda *xs: np.concatenate(xs, 1)),
    ("concat([i8[2], i32[3]])", lambda *xs: np.concatenate(xs)),
    ("pad(f64[2,3], 1)", lambda x: np.pad(x, 1)),
    ("pad(i8[2,3], (0,2), value=-7)", lambda x: np.pad(x, (0, 2), constant_values=-7)),
    ("pad(f64[2,3], ((0,1),(7,2)), 'reflect')", lambda x: np.pad(x, ((0, 1), (7, 2)), "reflect")),
    (
        "pad(f64[2,3], 4, 'wrap') + pad(f64[2,3], 4, 'edge')",
        lambda x, y: np.pad(x, 4, "wrap") + np.pad(y, 4, "edge"),
    ),
    (
        "rms_norm(f64[3,5], f64[5], 0.5)",
        lambda x, w: x / np.sqrt((x * x).mean(1)[:, None] + 0.5) * w,
    ),
    ("attention(f64[2,6,3,4], f64[2,2,5,4], f64[2,2,5,7])", attention),
    ("attention(f64[2,2,3,4], f64[2,2,5,4], f64[2,2,5,7], f64[2,1,1,5])", attention),
    (
        "attention(f64[1,2,3,4], f64[1,2,5,4], f64[1,2,5,7], causal=True, scale=2)",
        lambda *xs: attention(*xs, np.where(np.tri(3, 5), 0, -np.inf), 2),
    ),
]


def random_array(rng, tensor):
    if tensor.dtype == "float64":
        return np.asarray(rng.standard_normal(tensor.shape))
    info = np.iinfo(tensor.dtype)
    return rng.integers(info.min, info.max, tensor.shape, tensor.dtype, endpoint=True)


@pytest.mark.parametrize(("spec", "function"), CASES, ids=[spec for spec, _ in CASES])
def test_operators_match_numpy(spec, function):
    workload, rng = Workload.parse(spec), np.random.default_rng(0)
    inputs = [random_array(rng, tensor) for tensor in workload.inputs]
    (result,), expected = evaluate(workload, inputs), np.asarray(function(*inputs))
    assert result.shape == expected.shape == workload.outputs[0].shape
    assert result.dtype == expected.dtype
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-12)
    else:
        np.testing.assert_array_equal(result, expected)
    assert Workload.from_json(workload.to_json()).to_json() == workload.to_json()


@pytest.mark.parametrize(
    ("spec", "operands"),
    [
        ("dense(f32[1,8], const.f32[4,8])", ["x0", "x1"]),
        ("dense(const.u8[2,3,8], i8[4,8])", ["x0", "x1"]),
        ("matmul(f32[3,8], f32[2,8,4])", ["x0", "x1"]),
        ("matmul(f32[2,3,8], f32[1,8,4])", ["x0", "x1"]),
        ("matmul(f32[3,8], f32[8])", ["x0", "x1"]),
        ("matmul(f32[8], f32[8,3])", ["x0", "x1"]),
        ("conv2d(f32[1,4,5,5], f32[4,4,1,1])", ["pad", "x1"]),
        ("conv2d(f32[1,5,5,4], f32[4,1,3,3], groups=4, layout='NHWC')", ["pad", "x1"]),
        ("conv2d_transpose(f32[1,4,5,5], f32[4,4,2,2])", ["dilate", "x1"]),
    ],
)
def test_products_read_the_data_then_the_weight(spec, operands):
    anchor = Workload.parse(spec).anchor
    assert [node.source.name for node in loads(anchor.body)] == operands
    assert anchor.body.op == "mul"
    assert all(isinstance(arg, Load) or arg.op == "cast" for arg in anchor.body.args)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmul(f32[2,3], f32[4,3])", r"inner sizes of f32\[2,3\] and f32\[4,3\] differ, 3 and 4"),
        ("matmul(f32[2,2,3], f32[5,3,4])", "do not broadcast"),
        ("dense(f32[2,3], f32[3,4])", "matmul takes it the other way round"),
        ("dense(f32[2,n], f32[4,m])", "differ, n and m"),
        ("relu(2)", "x must be a tensor"),
        ("f32[2,3] + f32[2]", "axis -1 has sizes 3 and 2"),
        ("einsum('ij,jk', f32[2,3], f32[4,5])", "axis 'j' has the sizes 4 and 3"),
        ("einsum('ij->ik', f32[2,3])", "axis 'k'"),
        ("einsum('i', f32[2,3])", "does not fit"),
        ("conv2d(f32[3,8,8], f32[4,3,3,3])", r"4 axes \(NCHW\)"),
        ("conv2d(f32[1,8,8,3], f32[4,3,3,3])", "8 channels as NCHW"),
        ("conv2d(f32[1,4,8,8], f32[3,2,3,3], groups=2)", "do not split into 2 groups"),
        ("conv2d(f32[1,3,2,2], f32[4,3,3,3])", "larger than the padded input"),
        ("conv2d(f32[1,3,8,8], f32[4,3,3,3], stride=0)", "stride must be a whole number from 1"),
        ("conv2d(f32[1,3,8,8], f32[4,3,3,3], padding=(1,1,1))", "one value or 2"),
        ("conv2d(f32[1,3,8,8], f32[4,3,3,3], layout='CHWN')", "'NCHW' or 'NHWC'"),
        ("conv2d_transpose(f32[1,3,8,8], f32[3,4,3,3], 2, 0, 2)", "less than stride"),
        ("max_pool2d(f32[1,3,8,8], 2, padding=2)", "less than the kernel"),
        ("softmax(f32[2,3], 2)", "has no axis 2"),
        ("sum(f32[2,3], (1,-1))", "repeated"),
        ("max(f32[2,0], 1)", "extent 0"),
        ("layer_norm(f32[2,3], f32[2], f32[2])", "last axes"),
        ("transpose(f32[2,3,4], (1,0))", "all 3 axes"),
        ("reshape(f32[2,3], (4,-1))", "6 elements"),
        ("take(f32[4], f32[2])", "must be integers"),
        ("take(f32[0], i64[2])", "empty axis"),
    ],
)
def test_wrong_shapes_and_arguments_are_explained(spec, message):
    with pytest.raises(WorkloadError, match=message):
        Workload.parse(spec)


def test_a_query_that_sees_no_key_gives_zeros():
    workload = Workload.parse("attention(f32[2,4], f32[3,4], f32[3,1], bool[2,3])")
    q, k, v = np.ones((2, 4), "f"), np.ones((3, 4), "f"), np.array([[1], [2], [6]], "f")
    mask = np.array([[True, False, True], [False, False, False]])
    assert evaluate(workload, [q, k, v, mask])[0].tolist() == [[3.5], [0]]


def test_a_nan_is_the_extreme():
    x = np.array([1, np.nan, 9, np.nan, -9], "f")
    assert evaluate(Workload.parse("argmax(x := f32[5]), argmin(x)"), [x]) == [1, 1]


@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_only_sums_of_halves_are_float32(half):
    kept = (
        "gelu(x), softmax(x), layer_norm(x, w := H[4], w), rms_norm(x, w), mean(x), min(x), x * x"
    )
    spec = f"dense(x := H[2,4], x), sum(x), {kept}".replace("H", half)
    first, second, *others = (x.dtype for x in Workload.parse(spec).outputs)
    assert first == second == "float32"
    assert set(others) == {Workload.parse(f"relu({half}[1])").inputs[0].dtype}
