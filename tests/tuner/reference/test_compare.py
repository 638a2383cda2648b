"""Comparing outputs with the reference."""

import numpy as np
import pytest

from registry.workload import Workload
from tuner.reference.compare import Expected, mismatch, tolerance_for

EXPECTED = np.array([100, 0, np.nan, -np.inf, 1e-60])


def changed(position, value, dtype="float32"):
    array = EXPECTED.astype(dtype)
    array[position] = value
    return [array]


def test_errors_are_relative_to_the_largest_finite_value():
    assert mismatch(changed(1, 0.009), [EXPECTED]) is None
    assert mismatch(changed(1, 0.011), Expected([EXPECTED])) == (
        "output 0 has 0.011 at [1] instead of 0.0 ± 0.01"
    )
    assert mismatch(changed(1, 0.011), [EXPECTED], tolerance=1e-3) is None
    assert mismatch(changed(1, 1e-9, "float64"), [EXPECTED]) is None
    assert "at [1]" in mismatch(changed(1, 1e-7, "float64"), [EXPECTED])


@pytest.mark.parametrize(("position", "value"), [(0, np.nan), (0, np.inf), (2, 0), (3, np.inf)])
def test_nan_and_infinity_must_agree(position, value):
    assert f"at [{position}]" in mismatch(changed(position, value), [EXPECTED])


def test_what_float32_cannot_hold_is_expected_as_it_rounds():
    assert mismatch(np.float32([0]), np.array([1e-60])) is None
    assert mismatch(np.float32([np.inf, 1]), np.array([1e60, 1])) is None
    assert "at [1]" in mismatch(np.float32([np.inf, 2]), np.array([1e60, 1]))


def test_integers_are_exact_to_the_last_element():
    expected = np.full((300, 300), 2**60)
    actual = expected.copy()
    assert mismatch([expected, actual], [expected, expected], tolerance=1) is None
    actual[-1, -1] += 1
    assert mismatch([expected, actual], [expected, expected], tolerance=1).startswith(
        f"output 1 has {2**60 + 1} at [299, 299]"
    )


def test_counts_shapes_and_kinds():
    assert "0 outputs instead of 1" in mismatch([], [EXPECTED])
    assert "shape [1, 5]" in mismatch([EXPECTED[None]], [EXPECTED])
    assert "is int64" in mismatch([np.zeros(2, np.int64)], [np.zeros(2)])
    assert mismatch([np.zeros((0, 3), np.float32)], [np.zeros((0, 3))]) is None


def test_the_narrowest_float_sets_a_workloads_tolerance():
    assert tolerance_for(Workload.parse("exp(f32[2]) + f64[2]")) == 1e-4
    assert tolerance_for(Workload.parse("exp(f64[2])")) == 1e-10
