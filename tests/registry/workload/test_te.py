"""The tensor expression language: types, stages and mistakes."""

import doctest
import functools
import math

import numpy as np
import pytest

from registry.errors import WorkloadError
from registry.workload import Workload, te
from registry.workload.scalar.index import Index
from tuner.reference.interpreter import evaluate

A = te.placeholder((4, 6), name="A")
V = te.placeholder((4,), name="V")
K = te.reduce_axis(6)


def one(dtype):
    return te.placeholder((), dtype)[()]


def test_the_example_in_the_docstring():
    assert doctest.testmod(te) == (0, 3)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda i: one("float32") * 2.5 + i, "float32"),
        (lambda i: np.float64(2) * one("float32"), "float32"),
        (lambda i: one("float32") + one("float64"), "float64"),
        (lambda i: one("int32") * one("float32"), "float64"),
        (lambda i: one("uint8") + one("int8"), "int16"),
        (lambda i: one("int8") + 1, "int8"),
        (lambda i: one("int8") + te.cast(i, "int64"), "int64"),
        (lambda i: one("int32") / 2, "float64"),
        (lambda i: te.exp(one("int8")), "float32"),
        (lambda i: (one("float32") > 0) * one("float32"), "float32"),
        (lambda i: te.where(i == 2, 1.0, 0), "float32"),
        (lambda i: i * 2, "int64"),
        (lambda i: i < 2, "bool"),
        (lambda i: te.sum(one("uint8"), K), "int32"),
        (lambda i: te.max(one("uint8"), K), "uint8"),
        (lambda i: te.max(one("bool"), K), "bool"),
    ],
)
def test_result_types(function, dtype):
    assert te.compute((4,), function).dtype == dtype


def test_weak_floats_are_computed_in_the_type_that_they_meet():
    for dtype in ("float32", "float64"):
        x = te.placeholder((4,), dtype, "x")
        scaled = te.compute((4,), lambda i, x=x: x[i] * (i * 0.1))
        assert str(scaled).endswith(f"x[i] * ({dtype}(i) * 0.1)")


def test_arithmetic_on_axes_stays_an_index():
    stage = te.compute((4,), lambda i: te.minimum(te.abs(i * 2 - 3) // 2, 3) % -3)
    assert isinstance(stage.body, Index)
    expected = np.minimum(abs(np.arange(4) * 2 - 3) // 2, 3) % -3
    assert evaluate(Workload([], [stage]), [])[0].tolist() == expected.tolist()


def test_dividing_by_an_axis_follows_numpy():
    stage = te.compute((5,), lambda i: 7 // (i - 2) * 10 + 7 % (i - 2))
    assert evaluate(Workload([], [stage]), [])[0].tolist() == [-41, -70, 0, 70, 31]


def test_comparing_with_a_literal_outside_the_type_does_not_wrap():
    x = te.placeholder((2,), "uint8")
    stage = te.compute((2,), lambda i: (x[i] < 300) & (x[i] > -1))
    assert evaluate(Workload([x], [stage]), [np.array([0, 255], np.uint8)])[0].all()


def test_bytes_are_widened_before_they_are_multiplied():
    a, b = te.placeholder((6,), "uint8", "a"), te.placeholder((6,), "int8", "b")
    assert "int32(a[k]) * int32(b[k])" in str(te.compute((), lambda: te.sum(a[K] * b[K], K)))


def test_nested_reductions_become_stages():
    j = te.reduce_axis(4, "j")
    out = te.compute((4,), lambda i: V[i] + te.max(te.sum(A[j, K] * A[i, K], K), j), "out")
    workload = Workload([A, V], [out])
    assert [stage.reducer for stage in workload.stages] == ["sum", "max", None]
    a, v = np.arange(24.0).reshape(4, 6) - 9, np.arange(4.0)
    assert np.array_equal(evaluate(workload, [a, v])[0], v + (a @ a.T).max(axis=1))


def test_a_guard_around_a_reduction_still_guards_it():
    out = te.compute((6,), lambda i: te.where(i < 4, te.max(A[i, K], K), -1))
    a = np.arange(24.0).reshape(4, 6)
    assert evaluate(Workload([A], [out]), [a])[0].tolist() == [5, 11, 17, 23, -1, -1]


def test_stages_that_share_a_reduction_axis_get_their_own():
    first = te.compute((4,), lambda i: te.sum(A[i, K], K))
    second = te.compute((4,), lambda i: te.max(A[i, K], K))
    a, b = Workload([A], [first, second]).stages
    assert a.reduce_axes[0] is not b.reduce_axes[0]


def test_axes_are_named_by_the_parameters():
    stage = te.compute((2, 3, 4), lambda row, *rest: row)
    assert [axis.name for axis in stage.axes] == ["row", "i1", "i2"]


def test_tensors_broadcast_with_each_other_and_with_numbers():
    column, scalar = te.placeholder((4, 1)), te.placeholder(())
    out = 1 - (-A + column) * np.float32(2) / scalar
    a, c = np.arange(24.0).reshape(4, 6), np.arange(4.0).reshape(4, 1)
    result = evaluate(Workload([A, column, scalar], [out]), [a, c, np.array(4.0)])[0]
    assert np.array_equal(result, 1 - (-a + c) * 2 / 4)


def test_a_stage_is_constant_if_all_that_it_reads_is():
    w = te.placeholder((4,), constant=True)
    assert (w * 2).constant
    assert not (w * V).constant
    assert not (w * te.dim("n")).constant


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda i: V[i] if i < 2 else 0, "no truth value.*te.where"),
        (lambda i: te.where(0 < i < 2, 1, 0), "no truth value"),
        (lambda i: max(V[i], 0), "te.maximum"),
        (lambda i: te.where(i > 0 & i < 2, 1, 0), "parentheses"),
        (lambda i: A[i], "takes 2 indices, not 1"),
        (lambda i: V[i / 2], "not an integer"),
        (lambda i: V[1:], "got slice"),
        (lambda i: V, "one element of a tensor"),
        (lambda i: A[i, K], "outside a reduction"),
        (lambda i: te.sum(V[i], i), "te.reduce_axis"),
        (lambda i: te.sum(A[i, K], [K, K]), "same axis twice"),
        (lambda i: te.sum(te.where(i + K < 3, te.max(V[i + K], K), 0), K), "of its own"),
        (lambda i: te.max(V[i], te.reduce_axis(0)), "extent 0"),
        (lambda i: one("uint8") + 300, "300 does not fit in uint8"),
        (lambda i: i * 2**62, "overflows 64 bits"),
        (lambda i: np.exp(V[i]), "te's functions"),
        (lambda i: math.sqrt(V[i]), "te's functions"),
        (lambda i: np.ones(4)[i], "te.placeholder"),
        (lambda i: [1, 2, 3, 4][i], "te.placeholder"),
        (lambda i: np.ones(4) * V[i], "te.placeholder"),
        (lambda i: te.max(V[i], 0), "te.maximum"),
        (lambda i: te.reduce_axis((0, 6)), "extent alone"),
        (lambda i: V[i] ** 0.5, "te.sqrt"),
        (lambda i, j: V[i], "function of 1 parameters"),
        (lambda i: functools.reduce(lambda a, _: a + 1, range(2000), V[i]), "operations deep"),
    ],
)
def test_mistakes_in_a_stage(function, message):
    with pytest.raises(WorkloadError, match=message):
        te.compute((4,), function)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((-1,),), "negative"),
        (((2.0,),), "whole number"),
        (((2**30, 2**30),), "2\\^40 elements"),
        (((1,) * 17,), "at most 16 axes"),
        (((2,), "complex64"), "unknown element type 'complex64'"),
        (((2,), "float32", "a\nb"), "printable"),
    ],
)
def test_mistakes_in_an_input(arguments, message):
    with pytest.raises(WorkloadError, match=message):
        te.placeholder(*arguments)
