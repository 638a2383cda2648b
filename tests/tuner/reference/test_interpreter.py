"""The reference interpreter: its blocks, its arithmetic, and its guards."""

import tracemalloc

import numpy as np
import pytest

from registry.errors import ArgumentError
from registry.workload import Workload, te
from tuner.reference import interpreter as reference
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs


def mapped(function, *arrays):
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    output = te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    return evaluate(Workload(inputs, [output]), arrays)[0].tolist()


@pytest.mark.parametrize(
    "spec",
    [
        "softmax(matmul(f32[2,5,7], f32[7,3]))",
        "conv2d(f32[2,4,5,5], f32[6,2,3,3], 2, 1, groups=2)",
        "conv2d_transpose(f32[1,2,3,3], f32[2,3,3,3], 2, 1)",
        "dense(u8[5,19], i8[3,19])",
        "take(reshape(f32[6,5], (10,3)), i32[9], 0)",
    ],
)
def test_blocks_and_memory_layout_do_not_change_the_result(spec, monkeypatch):
    workload = Workload.parse(spec)
    inputs = sample_inputs(workload)
    (whole,) = evaluate(workload, inputs)
    monkeypatch.setattr(reference, "_BLOCK", 5)
    monkeypatch.setattr(reference, "_PRODUCT_BLOCK", 11)
    backwards = [np.asfortranarray(array[::-1])[::-1] for array in inputs]
    np.testing.assert_allclose(evaluate(workload, backwards)[0], whole, rtol=1e-12)


def test_memory_is_far_below_the_iteration_space():
    x, k = te.placeholder((256, 256)), te.reduce_axis(256)
    distance = te.compute((256, 256), lambda i, j: te.sum(te.abs(x[i, k] - x[j, k]), k))
    points = np.random.default_rng(0).random((256, 256))
    tracemalloc.start()
    try:
        (result,) = evaluate(Workload([x], [distance]), [points])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256**3
    np.testing.assert_allclose(result[7], abs(points - points[7]).sum(axis=1))


def test_a_product_is_summed_over_axes_that_it_does_not_use():
    x, k = te.placeholder((2,), "int32"), te.reduce_axis(5)
    total = te.compute((2, 3), lambda i, j: te.sum(x[i] * x[i], k))
    (result,) = evaluate(Workload([x], [total]), [np.array([2, 3], np.int32)])
    assert result.tolist() == [[20] * 3, [45] * 3]


def test_integers_wrap_and_divide_as_numpy_does():
    a, b = np.array([100, -128, -7, 7], np.int8), np.array([100, -1, 2, 0], np.int8)
    assert mapped(lambda x, y: x + y, a, b) == [-56, 127, -5, 7]
    assert mapped(lambda x, y: x // y, a, b) == [1, -128, -4, 0]
    assert mapped(lambda x, y: x % y, a, b) == [0, 0, 1, 0]


def test_casts_to_integers_saturate():
    x = np.array([np.nan, np.inf, -1e30, -2.9, 2.9, 2.0**63])
    assert mapped(lambda v: te.cast(v, "uint8"), x) == [0, 255, 0, 0, 2, 255]
    assert mapped(lambda v: te.cast(v, "int64"), x) == [0, 2**63 - 1, -(2**63), -2, 2, 2**63 - 1]


def test_steps_see_float32_values():
    x = np.array([0.7, 0.9], np.float32)  # In float64, ten times either is just below a whole.
    assert mapped(lambda v: te.cast(v * 10, "int32"), x) == [7, 9]
    assert mapped(lambda v: te.floor(v * 10), x) == [7, 9]
    assert mapped(te.round, np.array([0.5, 1.5, -2.5])) == [0, 2, -2]


def test_nan_wins_a_maximum():
    (result,) = evaluate(Workload.parse("max(relu(f32[3]))"), [np.array([1, np.nan, 2])])
    assert np.isnan(result)


def test_an_index_from_data_is_checked_only_where_it_is_used():
    table, rows = te.placeholder((3,)), te.placeholder((3,), "int64")
    picked = te.compute((3,), lambda i: te.where(rows[i] < 50, table[rows[i]], 0))
    workload, values = Workload([table, rows], [picked]), np.array([1.0, 2.0, 3.0])
    assert evaluate(workload, [values, np.array([-1, 99, 0])])[0].tolist() == [3, 0, 1]
    with pytest.raises(ArgumentError, match="index 3 is out of range for 3"):
        evaluate(workload, [values, np.array([0, 99, 3])])


def test_padding_around_nothing():
    workload = Workload.parse("conv1d(f32[1,1,0], f32[1,1,1], padding=1)")
    assert evaluate(workload, sample_inputs(workload))[0].tolist() == [[[0, 0]]]


def test_wrong_inputs():
    workload = Workload.parse("relu(i8[2])")
    with pytest.raises(ArgumentError, match="takes 1 inputs, not 0"):
        evaluate(workload, [])
    for array in (np.zeros(3, np.int8), np.zeros(2)):
        with pytest.raises(ArgumentError, match=r"'x0: i8\[2\]' is given as"):
            evaluate(workload, [array])
    with pytest.raises(ArgumentError, match="bind"):
        evaluate(Workload.parse("relu(f32[n])"), [np.zeros(2)])
