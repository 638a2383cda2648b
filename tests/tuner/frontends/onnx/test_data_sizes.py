"""Sizes that come from a model's data, against ONNX Runtime."""

import numpy as np
import pytest

import tuner
from registry import dispatch
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx.networks import agreeing, floats, save
from tuner.graph.assemble import model_of
from tuner.graph.sites import sites_of
from tuner.planning.probes import observed
from tuner.planning.samples import Sample
from tuner.runtime.memory import aligned_zeros


def ints(*values):
    return np.array(values, np.int64)


def test_slices_clamp_their_ends_and_go_either_way(tmp_path):
    text = """net (float[7] x, int64[1] start, int64[1] end, int64[1] step) => (float[n] y) {
        y = Slice (x, start, end, first, step)
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"first": [0]}))
    ends = -(2**63), -9, -3, -1, 0, 2, 7, 2**62
    for start, end, step in ((a, b, c) for a in ends for b in ends for c in (1, 3, -1, -2)):
        check(x=floats(7), start=ints(start), end=ints(end), step=ints(step))
    with pytest.raises(ArgumentError, match="gives its node 'y' a size of -1"):
        check.run({"x": floats(7), "start": ints(0), "end": ints(1), "step": ints(0)})


def test_a_shape_may_have_a_remainder_or_a_zero_and_must_fit(tmp_path):
    text = "net (float[2, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape (x, shape) }"
    check = agreeing(save(tmp_path / "m.onnx", text))
    for shape in ((3, 4), (-1, 2), (0, -1), (12, 1)):
        check(x=floats(2, 6), shape=ints(*shape))
    with pytest.raises(ArgumentError, match=r"'y' needs the elements of \[2, 6\] to fill .* = 5"):
        check.run({"x": floats(2, 6), "shape": ints(5, 2)})
    given, out = {"x": floats(2, 6), "shape": ints(3, 4)}, np.empty((3, 4), "f")
    assert check.run(given, out={"y": out})["y"] is out
    assert out.tolist() == given["x"].reshape(3, 4).tolist()
    with pytest.raises(ArgumentError, match="shape"):
        check.run(given, out={"y": np.empty((4, 3), "f")})


def test_sizes_that_meet_broadcast_or_fail_and_none_exhausts_memory(tmp_path):
    text = """net (int64[1] a, int64[1] b) => (float[n] y) {
        ones = ConstantOfShape <value = float[1] {1}> (a)
        count = Squeeze (b)
        steps = Range (zero, count, one)
        real = Cast <to = 1> (steps)
        y = Add (ones, real)
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"zero": 0, "one": 1}))
    for a, b in ((3, 3), (1, 4), (4, 1), (0, 0), (1, 0), (0, 1), (1, -5), (70_000, 1)):
        check(a=ints(a), b=ints(b))
    for a, b, error, words in (
        (2, 3, ArgumentError, "'y' needs sizes of axis -1 that broadcast"),
        (-1, 1, ArgumentError, "gives its node 'ones' a size of -1"),
        (2**62, 1, ArgumentError, "a size of 4,611,686,018,427,387,904"),
        (2**40, 1, MemoryError, "4,194,304 MB"),
    ):
        with pytest.raises(error, match=words):
            check.run({"a": ints(a), "b": ints(b)})
    check(a=ints(2), b=ints(2))
    assert check.run.sizes_for({"a": ints(1), "b": ints(5)})["steps_1"] == 5


def test_memory_for_sizes_from_data_stays_for_as_long_as_calls_need_it(tmp_path, monkeypatch):
    text = "net (int64[1] a) => (y) { y = ConstantOfShape <value = float[1] {1}> (a) }"
    run, sizes = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text))), []
    monkeypatch.setattr("tuner.runtime.staging._ALWAYS_KEPT", 1 << 10)
    monkeypatch.setattr(
        "tuner.runtime.heap._allocated", lambda n: sizes.append(n) or aligned_zeros((n,), "uint8")
    )
    for count in [10_000] * 40 + [10] * 40:
        run({"a": ints(count)})
    assert sizes.count(40_064) == sizes.count(104) == 1  # Each has 64 bytes to spare.


def test_layers_follow_sizes_from_data_down_to_none(tmp_path):
    text = """net (float[rows, 8] x, int64[2] parts, int64[4] pads) => (y, z) {
        kept, rest = Split (x, parts)
        few = Slice (kept, zero, three)
        y = MatMul (few, w)
        z = Pad (rest, pads)
    }"""
    check = agreeing(
        save(tmp_path / "m.onnx", text, weights={"zero": [0], "three": [3], "w": (8, 4)})
    )
    for first in (0, 2, 5):
        check(x=floats(6, 8), parts=ints(first, 6 - first), pads=ints(1, -2, 0, 3))
    with pytest.raises(ArgumentError, match="parts whose sum"):
        check.run({"x": floats(6, 8), "parts": ints(1, 1), "pads": ints(0, 0, 0, 0)})


@pytest.mark.slow
def test_a_sample_that_leaves_a_layer_no_rows_adds_nothing_to_its_statistics(tmp_path):
    text = """net (float[4, 8] x, int64[1] end) => (y) {
        a = Slice (x, zero, end)
        y = MatMul (a, w)
    }"""
    graph = tuner.load_onnx(
        save(tmp_path / "m.onnx", text, weights={"zero": [0], "w": (8, 8)})
    ).graph
    samples = [Sample("", {"x": floats(4, 8), "end": ints(end)}, {}) for end in (0, 1)]
    seen = observed(graph, sites_of(graph), samples, lambda x: tuner.compile(model_of(x)), False)
    np.testing.assert_allclose(seen["y"]["mean"], floats(4, 8)[0], rtol=1e-6)


def test_squeezing_all_axes_takes_any_size_from_data_but_one(tmp_path):
    text = "net (bool[n] x) => (int64[k] y) { places = NonZero (x)  y = Squeeze (places) }"
    check = agreeing(save(tmp_path / "m.onnx", text))
    for count in (0, 2, 3):
        check(x=np.arange(3) < count)
    with pytest.raises(ArgumentError, match="not to be 1, since it names no axes"):
        check.run({"x": np.arange(3) < 1})


def test_indices_are_broadcast_to_the_larger_of_two_shapes(tmp_path):
    text = """net (int64[n] a, int64[m] b) => (int64[k] y) {
        of_a = Shape (a)  of_b = Shape (b)  both = Max (of_a, of_b)
        wide_a = Expand (a, both)  wide_b = Expand (b, both)  y = Sub (wide_a, wide_b)
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text))
    check(a=ints(1, 2, 3), b=ints(9, 5, 7))
    check(a=ints(1), b=ints(9, 5, 7))


def test_calls_are_wholly_native_once_the_dispatch_block_has_ended(tmp_path):
    path = save(tmp_path / "m.onnx", "net (bool[n] x) => (int64[1, k] y) { y = NonZero (x) }")
    with dispatch():
        run, given = tuner.compile(tuner.load_onnx(path)), {"x": np.arange(5) > 2}
        run(given)
        assert run._entry.quickly(given, None) is None
    assert run._entry.quickly(given, None)["y"].tolist() == [[3, 4]]
