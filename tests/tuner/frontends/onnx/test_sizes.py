"""Sizes as exporters compute them, which must stay dynamic."""

import numpy as np
import pytest

import tuner
from registry import TunebookError
from tests.tuner.frontends.onnx.networks import assert_right, floats, save

_NUMBERS = {
    **{name: np.float32(n) for name, n in {"zero": 0, "one": 1, "two": 2, "three": 3}.items()},
    "first": np.int64(0),
    "axis": [0],
}


def _in_floats(path, size, divisor="two"):
    """x, padded to a whole number of strides, and a range that is as long as x."""
    text = f"""net (float[{size}] x) => (y, places) {{
        shape = Shape (x)  count = Gather (shape, first)  real = Cast <to = 1> (count)
        ratio = Div (real, {divisor})  strides = Ceil (ratio)  reach = Mul (strides, {divisor})
        lack = Sub (reach, real)  after = Clip (lack, zero)  listed = Unsqueeze (after, axis)
        whole = Cast <to = 7> (listed)  pads = Concat <axis = 0> (axis, whole)
        y = Pad (x, pads)
        places = Range (zero, real, one)
    }}"""
    return save(path / "m.onnx", text, weights=_NUMBERS)


def test_dynamic_sizes_computed_in_floats(tmp_path):
    path = _in_floats(tmp_path, "n")
    run = tuner.compile(tuner.load_onnx(path))
    for size in (1, 6, 7):
        assert_right(run, path, {"x": floats(size)})


def test_sizes_that_floats_round_are_computed_in_each_call(tmp_path):
    path = _in_floats(tmp_path, "n", "three")
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(7)})
    assert not tuner.load_onnx(path, {"n": 7}).wiring.routine


def test_a_difference_of_sizes_is_divided_toward_zero(tmp_path):
    text = """net (float[n] x, float[m] like) => (y) {
        n = Shape (x)  m = Shape (like)  gap = Sub (m, n)  half = Div (gap, two)
        count = Add (n, half)  y = ConstantOfShape (count)
    }"""
    run = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"two": [2]})))
    assert [len(run({"x": floats(5), "like": floats(m)})["y"]) for m in (2, 5, 8)] == [4, 5, 6]


@pytest.mark.parametrize("join", ["Concat <axis = 1>", "Add"])
def test_a_skip_connection_runs_at_the_sizes_where_it_fits(join, tmp_path):
    text = f"""net (float[1, 2, h, w] x) => (y) {{
        low = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        up = Resize (low, , twice)
        y = {join} (x, up)
    }}"""
    path = save(tmp_path / "m.onnx", text, weights={"twice": np.float32([1, 1, 2, 2])})
    run = tuner.compile(tuner.load_onnx(path))
    for size in ((4, 6), (10, 2)):
        assert_right(run, path, {"x": floats(1, 2, *size)})
    with pytest.raises(TunebookError, match="cannot run with h = 5, w = 6: its node 'y'"):
        run({"x": floats(1, 2, 5, 6)})
    with pytest.raises(TunebookError, match=r"Concat|Add"):
        tuner.load_onnx(path, {"h": 5, "w": 6})


def test_a_reshape_to_its_own_size_written_another_way(tmp_path):
    text = """net (float[1, 4, n] x) => (y) {
        low = MaxPool <kernel_shape = [2], strides = [2]> (x)
        n = Shape <start = 2> (x)  half = Div (n, two)  shape = Concat <axis = 0> (two, two, half)
        y = Reshape (low, shape)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"two": [2]})
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(1, 4, 7)})


def test_tokens_become_an_image_again(tmp_path):
    text = """net (float[1, 2, h, w] x) => (y) {
        low = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)  shape = Shape (low)
        tokens = Reshape (low, flat)  twice = Concat <axis = 1> (tokens, tokens)
        mixed = MatMul (w, twice)  image = Reshape (mixed, shape)
        y = Relu (image)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"flat": [1, 2, -1], "w": (2, 4)})
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(1, 2, 7, 4)})


def test_a_branch_that_shapes_decide(tmp_path):
    text = """net (float[n, width] x) => (y) {
        width = Shape <start = 1> (x)  single = Equal (width, one)  doubled = Add (x, x)
        y = If (single) <
            then_branch = a () => (p) { axis = Constant <value = int64[1] {1}> ()
                                        p = Squeeze (doubled, axis) },
            else_branch = b () => (q) { q = Neg (x) }>
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"one": [1]})
    for width in (1, 3):
        run = tuner.compile(tuner.load_onnx(path, {"width": width}))
        assert_right(run, path, {"x": floats(4, width)})
    run = tuner.compile(tuner.load_onnx(path))
    for width in (1, 3):
        assert_right(run, path, {"x": floats(4, width)})


def test_a_dynamic_axis_is_cut_into_windows(tmp_path):
    text = "net (float[n, 2] x) => (y) { a = Relu (x)  b = Reshape (a, windows)  y = Softmax (b) }"
    path = save(tmp_path / "m.onnx", text, weights={"windows": [-1, 3, 2]})
    run = tuner.compile(tuner.load_onnx(path))
    assert_right(run, path, {"x": floats(12, 2)})
    with pytest.raises(TunebookError, match="cannot run with n = 7: its node 'b'"):
        run({"x": floats(7, 2)})


def test_the_first_token_of_a_dynamic_length(tmp_path):
    text = "net (float[2, n, 4] x) => (y) { a = Gather <axis = 1> (x, first)  y = MatMul (a, w) }"
    path = save(tmp_path / "m.onnx", text, weights={"first": np.int64(0), "w": (4, 3)})
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(2, 5, 4)})


def test_reflection_at_the_ends_of_a_dynamic_axis(tmp_path):
    text = 'net (float[n] x) => (y) { y = Pad <mode = "reflect"> (x, pads) }'
    path = save(tmp_path / "m.onnx", text, weights={"pads": [1, 2]})
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(5)})


def test_a_slice_whose_open_end_is_merely_large(tmp_path):
    text = """net (float[n, 3] x) => (y) {
        whole = Slice (x, start, far, start)  shape = Shape (x)  y = Expand (whole, shape)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"start": [0], "far": [10**9]})
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": floats(5, 3)})


def test_a_height_that_must_pool_down_to_one_row(tmp_path):
    text = """net (float[1, 2, h, w] x) => (y) {
        low = MaxPool <kernel_shape = [3, 1], strides = [3, 1]> (x)
        w = Shape <start = 3> (x)  shape = Concat <axis = 0> (front, w)
        row = Reshape (low, shape)  y = Concat <axis = 1> (low, row)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"front": [1, 2, 1]})
    run = tuner.compile(tuner.load_onnx(path))
    for size in ((3, 6), (5, 2)):
        assert_right(run, path, {"x": floats(1, 2, *size)})
    with pytest.raises(TunebookError, match="cannot run with h = 6, w = 2: its node 'row'"):
        run({"x": floats(1, 2, 6, 2)})
