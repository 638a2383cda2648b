"""Reads outside a tensor are refused when a stage is defined, and safe ones are not."""

import itertools
import random

import pytest

from registry.errors import WorkloadError
from registry.workload import te

N, M = te.dim("n"), te.dim("m")

# Each takes the size n of x, and gives the size of a stage and its element.
SAFE = {
    "reversed": lambda x, n: (n, lambda i: x[n - 1 - i]),
    "conjunction": lambda x, n: (n + 2, lambda i: te.where((i >= 1) & (i <= n), x[i - 1], 0)),
    "else": lambda x, n: (n + 2, lambda i: te.where((i < 1) | (i > n), 0, x[i - 1])),
    "not": lambda x, n: (n + 1, lambda i: te.where(~(i >= n), x[i], 0)),
    "nested": lambda x, n: (n + 2, lambda i: te.where(i > 0, te.where(i > n, 0, x[i - 1]), 1)),
    "unequal": lambda x, n: (n + 1, lambda i: te.where(i == 0, 0, x[i - 1])),
    "either": lambda x, n: (n, lambda i: te.where((i == 1) | (i > 3), x[i - 1], 0)),
    "concatenated": lambda x, n: (n * 2, lambda i: te.where(i < n, x[i], x[i - n])),
    "clamped": lambda x, n: (n * 2, lambda i: x[te.minimum(te.maximum(i - 3, 0), n - 1)]),
    "clamped outside": lambda x, n: (n * 2, lambda i: x[te.maximum(te.minimum(i - 3, n - 1), 0)]),
    "strided": lambda x, n: ((n - 3) // 2 + 1, lambda i: x[i * 2 + 2]),
    "upsampled": lambda x, n: (n * 3, lambda i: x[i // 3]),
    "tiled": lambda x, n: (n * 3, lambda i: x[i % n]),
    "spread": lambda x, n: (n * 2 + 1, lambda i: te.where(i % 2 == 1, x[i // 2], 0)),
    "with data": lambda x, n: (n, lambda i: te.where((i > 0) & (x[i] > 0), x[i - 1], 0)),
}
UNSAFE = {
    "past the end": lambda x, n: (n, lambda i: x[i + 1]),
    "negative": lambda x, n: (n, lambda i: x[-1]),
    "wrong branch": lambda x, n: (n + 1, lambda i: te.where(i < n, 0, x[i])),
    "off by one": lambda x, n: (n + 1, lambda i: te.where(i <= n, x[i], 0)),
    "half a guard": lambda x, n: (n + 2, lambda i: te.where(i >= 1, x[i - 1], 0)),
    "or for and": lambda x, n: (n + 2, lambda i: te.where((i >= 1) | (i <= n), x[i - 1], 0)),
    "data only": lambda x, n: (n, lambda i: te.where((i > 0) | (x[i] > 0), x[i - 1], 0)),
    "in the condition": lambda x, n: (n, lambda i: te.where((i > 0) & (x[i - 1] > 0), 1, 0)),
    "also unguarded": lambda x, n: (n, lambda i: te.where(i > 0, x[i - 1], 0) + x[i - 1]),
    "strided": lambda x, n: ((n - 3) // 2 + 1, lambda i: x[i * 2 + 3]),
}
SIZES = pytest.mark.parametrize("size", [9, 10**9 + 1, N], ids=str)


@SIZES
@pytest.mark.parametrize("case", SAFE)
def test_safe_reads_are_accepted(case, size):
    extent, element = SAFE[case](te.placeholder((size,)), size)
    assert te.compute((extent,), element).shape == (extent,)


@SIZES
@pytest.mark.parametrize("case", UNSAFE)
def test_unsafe_reads_are_refused(case, size):
    extent, element = UNSAFE[case](te.placeholder((size,)), size)
    with pytest.raises(WorkloadError, match="out of range"):
        te.compute((extent,), element)


def test_the_message_gives_the_offending_index():
    x, k = te.placeholder((8,), name="x"), te.reduce_axis(3)
    with pytest.raises(WorkloadError) as caught:
        te.compute((7,), lambda i: te.sum(x[i + k], k), "blur")
    assert str(caught.value).startswith(
        "stage 'blur' reads x[i + k] out of range: at i = 6, k = 2, an index is 8 and the axis "
        "has 8 elements."
    )


def test_flattening_by_hand_with_dimensions():
    matrix, flat = te.placeholder((M, N)), te.placeholder((M * N,))
    assert te.compute((M, N), lambda i, j: flat[i * N + j]).shape == (M, N)
    assert te.compute((M * N,), lambda t: matrix[t // N, t % N]).shape == (M * N,)
    with pytest.raises(WorkloadError, match="out of range"):
        te.compute((M, N), lambda i, j: flat[i * M + j])


def test_what_holds_only_for_some_sizes_is_refused():
    x = te.placeholder((N,))
    with pytest.raises(WorkloadError, match="n = 0"):
        te.compute((1,), lambda i: x[0])
    with pytest.raises(WorkloadError, match="cannot prove"):
        te.compute((N,), lambda i: te.placeholder((5000,))[i])
    with pytest.raises(WorkloadError, match="divisor may be 0"):
        te.compute((4,), lambda i: i // N)


def test_an_empty_stage_reads_nothing():
    x = te.placeholder((0,))
    assert te.compute((0,), lambda i: x[i + 5]).shape == (0,)
    assert te.compute((3,), lambda i: te.sum(x[i], te.reduce_axis(0))).shape == (3,)


def test_random_static_reads_are_judged_exactly():
    rng = random.Random(0)
    verdicts = []
    for _ in range(200):
        a, b, c, d, e, f = (rng.randint(-2, 3) for _ in range(6))
        size, step = rng.randint(1, 12), rng.randint(1, 3)

        def position(i, j, a=a, b=b, c=c, d=d, step=step):
            return (i * a + j * b + i * j * d + c) // step

        def guard(i, j, e=e, f=f):
            return (i * e + j >= f) & ((i % 2 == 0) | (j * j < 5))

        points = itertools.product(range(4), range(5))
        is_safe = all(0 <= position(i, j) < size for i, j in points if guard(i, j))
        x = te.placeholder((size,))
        try:
            te.compute((4, 5), lambda i, j, x=x: te.where(guard(i, j), x[position(i, j)], 0))
            verdicts.append(True)
        except WorkloadError:
            verdicts.append(False)
        assert verdicts[-1] == is_safe
    assert 20 < sum(verdicts) < 180
