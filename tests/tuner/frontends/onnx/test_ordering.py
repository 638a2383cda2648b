"""Sorting, selection and suppression, at sizes beyond those of ONNX's own cases."""

import numpy as np
import onnxruntime
import pytest

import tuner
from registry.errors import TunebookError
from tests.tuner.frontends.onnx.networks import floats, save

RNG = np.random.default_rng(0)


@pytest.fixture
def compiled(tmp_path):
    def make(text, **weights):
        return tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text, weights=weights)))

    return make


def _with_ties(*shape):
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-42])
    x = np.round(floats(*shape) * 9)
    return np.where(RNG.random(shape) < 0.02, RNG.choice(edges, shape), x)


def _assert_top(results, x, count, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    places = np.argsort(-ranks if largest else ranks, 1, "stable")[:, :count]
    np.testing.assert_array_equal(results["at"], places, strict=True)
    np.testing.assert_array_equal(results["y"], np.take_along_axis(x, places, 1), strict=True)


@pytest.mark.parametrize(
    ("size", "count", "largest"),
    [(1003, 70, 1), (333, 333, 0), pytest.param(9001, 256, 1, marks=pytest.mark.slow)],
)
def test_top_k_is_stable_and_takes_nan_for_the_largest(size, count, largest, compiled):
    text = f"net (float[2, {size}] x) => (y, at) {{ y, at = TopK <largest = {largest}> (x, k) }}"
    x = _with_ties(2, size)
    _assert_top(compiled(text, k=[count])({"x": x}), x, count, largest)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "int64", "uint64"])
def test_top_k_takes_its_sizes_from_each_call(kind, compiled):
    run = compiled(f"net ({kind}[rows, n] x, int64[1] k) => (y, at) {{ y, at = TopK (x, k) }}")
    for rows, size, count in [
        (1, 1, 1),
        (3, 33, 0),
        (0, 9, 2),
        (2, 129, 129),
        (1, 5000, 90),
        (2, 0, 0),
    ]:
        wide = RNG.integers(-9, 9, (2, rows, size))
        x = (
            _with_ties(rows, size)
            if kind == "float"
            else ((wide[0] << 60) + (wide[1] << 29)).astype(kind)
        )
        _assert_top(run({"x": x, "k": np.array([count])}), x, count, True)
    with pytest.raises(TunebookError, match="<= n"):
        run({"x": x, "k": np.array([1])})


@pytest.mark.slow
def test_top_k_narrows_down_a_dynamic_size_several_times(compiled):
    run = compiled("net (float[2, n] x) => (y, at) { y, at = TopK (x, k) }", k=[256])
    for size in (256, 257, 1025, 4099, 70001):
        _assert_top(run({"x": (x := _with_ties(2, size))}), x, 256, True)


def test_an_old_top_k_has_its_count_as_an_attribute(tmp_path):
    text = "net (float[2, 9] x) => (y, at) { y, at = TopK <k = 3> (x) }"
    run, x = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text, opset=9))), floats(2, 9)
    _assert_top(run({"x": x}), x, 3, True)


def test_a_sort_takes_time_n_log_n(tmp_path):
    def flops(size):
        text = f"net (float[{size}] x) => (y, at) {{ y, at = TopK (x, k) }}"
        model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"k": [size]}))
        return sum(layer.workload.flops for layer in model.layers)

    assert flops(1 << 20) < 4 * 1024 * flops(1 << 10)


def test_constants_are_sorted_while_loading_and_nothing_is_no_error(tmp_path):
    text = """net (float[3] x, float[0, 2] none) => (y, z) {
        best, at = TopK (c, k)  y = Add (x, best)  z = Unique (none) }"""
    weights = {"c": floats(70), "k": [3]}
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights=weights))
    assert not any(stage.is_sequential for x in model.layers for stage in x.workload.stages)
    y, z = tuner.compile(model)({"x": np.zeros(3, "f"), "none": floats(0, 2)}).values()
    assert y.tolist() == sorted(floats(70).tolist())[:-4:-1] and z.shape == (0,)


def test_nonzero_gives_each_call_its_own_size(compiled):
    run = compiled("net (float[3, 5, 7] x) => (y) { y = NonZero (x) }")
    for x in (
        np.where(floats(3, 5, 7) > 0, _with_ties(3, 5, 7), 0),
        np.zeros((3, 5, 7), "f"),
        floats(3, 5, 7),
    ):
        np.testing.assert_array_equal(run({"x": x})["y"], np.nonzero(x))


@pytest.mark.slow
def test_unique_rows_of_any_number(compiled):
    run = compiled("net (int32[n, 2] x) => (a, b, c, d) { a, b, c, d = Unique <axis = 0> (x) }")
    for size in (0, 1, 300):
        x = RNG.integers(-4, 4, (size, 2), "int32")
        for got, want in zip(
            run({"x": x}).values(), np.unique(x, True, True, True, 0), strict=True
        ):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("size", ["200", pytest.param("n", marks=pytest.mark.slow)])
def test_suppression_agrees_with_onnx_runtime(size, compiled, tmp_path):
    least = ", least" * (size == "n")
    run = compiled(
        f"""net (float[2, {size}, 4] boxes, float[2, 3, {size}] scores, int64[1] most) => (y) {{
        y = NonMaxSuppression (boxes, scores, most, overlap{least}) }}""",
        overlap=np.float32([0.3]),
        least=np.float32([0.5]),
    )
    peer = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for n, most in [(200, 500), (200, 7), (200, 0), *[(0, 5), (1, 5), (65, 99)] * bool(least)]:
        boxes = RNG.integers(0, 30, (2, n, 4)).astype("float32")
        feeds = {"boxes": boxes, "scores": floats(2, 3, n).round(1), "most": np.array([most])}
        np.testing.assert_array_equal(run(feeds)["y"], peer.run(None, feeds)[0], strict=True)
