"""Workloads with updates and scans. Each comes with the same computation in plain NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from registry import Workload, te

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def _filled(shape, value, dtype="float32"):
    return te.compute(shape, lambda *_: te.cast(value, dtype))


def _rows(how, n):
    x, rows = te.placeholder((9, 21)), te.placeholder((n,), "int64")
    new = te.placeholder((n, 21))

    def in_numpy(x, rows, new):
        x, ufunc = x.copy(), {"add": np.add, "mul": np.multiply, "min": np.minimum}.get(how)
        for row, values in zip(rows, new, strict=True):
            x[row] = ufunc(x[row], values) if ufunc else values
        return [x]

    out = te.update(x, (n, 21), lambda k, j: ((rows[k], j), new[k, j]), how)
    return Workload([x, rows, new], [out]), in_numpy


for _how in ("set", "add", "mul", "min"):
    CASES[f"rows_{_how}"] = lambda n, how=_how: _rows(how, n)


@case
def histogram_of_constant_start(n):
    """The start is the same at every call, and yet is not to be changed for the next."""
    start, at = te.placeholder((3, 7), "int32", constant=True), te.placeholder((3, n), "int32")
    doubled = te.compute((3, 7), lambda i, j: start[i, j] * 2)
    out = te.update(doubled, (3, n), lambda i, k: ((i, at[i, k]), 1, at[i, k] % 3 != 0), "add")

    def in_numpy(start, at):
        counts = start * 2
        for i, k in np.argwhere(at % 3 != 0):
            counts[i, at[i, k]] += 1
        return [counts]

    return Workload([start, at], [out]), in_numpy


@case
def old_elements_are_still_read(n):
    x = te.placeholder((n + 1,))
    y = te.compute(x.shape, lambda i: x[i] * 2)
    shifted = te.update(y, (n + 1,), lambda i: (i + 1, y[i], i < n))
    cleared = te.update(shifted, (), lambda: (0, 5))
    both = te.compute(x.shape, lambda i: cleared[i] + shifted[i] * 3)
    ahead = te.compute(x.shape, lambda i: y[i] - 1)

    def in_numpy(x):
        shifted = np.r_[x[:1], x[:-1]] * 2
        return [np.r_[5, shifted[1:]] + shifted * 3, x * 2 - 1]

    return Workload([x], [both, ahead]), in_numpy


@case
def running_sum_backwards(n):
    x = te.placeholder((3, n))

    def step(t, total):
        return te.compute((3,), lambda i: total[i] + x[i, t])

    out = te.scan(n, step, _filled((3,), 0), reverse=True)
    return Workload([x], [out]), lambda x: [np.cumsum(x.T[::-1], 0)[::-1]]


@case
def recurrence_with_a_product(n):
    x, w = te.placeholder((n, 3, 20)), te.placeholder((20, 20), constant=True)
    first, k = te.placeholder((3, 20)), te.reduce_axis(20)

    def step(t, h, count):
        product = te.compute((3, 20), lambda b, j: te.sum(h[b, k] * w[j, k], axis=k))
        new = te.compute((3, 20), lambda b, j: te.tanh(product[b, j] / 8 + x[t, b, j]))
        return new, te.compute((3,), lambda b: count[b] + te.max(new[b, k], axis=k))

    def in_numpy(x, w, h):
        steps = [h := np.tanh(h @ w.T / 8 + row) for row in x]
        steps = np.reshape(steps, x.shape)
        return [steps, np.cumsum(steps.max(2), 0)]

    return Workload([x, w, first], te.scan(n, step, (first, _filled((3,), 0)))), in_numpy


@case
def padded_window_in_a_step(n):
    x, w = te.placeholder((n, 2, 6)), te.placeholder((2, 2, 5), constant=True)
    c, k = te.reduce_axis(2), te.reduce_axis(5)

    def step(t, h):
        def padded(c, i):
            return te.where((i >= 2) & (i < 8), h[c, i - 2] + x[t, c, i - 2], 0)

        wide = te.compute((2, 10), padded)
        return te.compute((2, 6), lambda o, i: te.sum(wide[c, i + k] * w[o, c, k], [c, k]) / 4)

    def in_numpy(x, w):
        h = np.zeros((2, 6))
        for row in x:
            windows = sliding_window_view(np.pad(h + row, [(0, 0), (2, 2)]), 5, 1)
            h = np.einsum("cik,ock->oi", windows, w) / 4
        return [h]

    return Workload([x, w], [te.fold(n, step, _filled((2, 6), 0))]), in_numpy


@case
def states_that_change_places(n):
    x = te.placeholder((5,), "int32")

    def step(t, a, b):
        return b, te.update(a, (), lambda: (t % 5, b[(t + 1) % 5]), "add")

    def in_numpy(x, steps):
        a, b = x.copy(), x.copy()
        for t in range(len(steps)):
            a[t % 5] += b[(t + 1) % 5]
            a, b = b, a
        return [a, b]

    return Workload([x, te.placeholder((n,))], te.fold(n, step, (x, x))), in_numpy


@case
def scan_in_a_scan(n):
    x = te.placeholder((n, 4), "int64")

    def outer(t, total):
        def inner(u, part):
            return te.compute((), lambda: part[()] * 3 + x[t, u] + total[u])

        part = te.fold(4, inner, _filled((), 1, "int64"))
        return te.update(total, (), lambda: (t % 4, part[()] % 101))

    def in_numpy(x):
        total = np.zeros(4, "int64")
        for t, row in enumerate(x):
            total[t % 4] = (81 + (row + total) @ [27, 9, 3, 1]) % 101
        return [total]

    return Workload([x], [te.fold(n, outer, _filled((4,), 0, "int64"))]), in_numpy


@case
def largest_and_its_place(n):
    x = te.placeholder((2, n + 1))

    def first_largest(a, b):
        wins = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return te.where(wins, a[0], b[0]), te.where(wins, a[1], b[1])

    both = te.reduce(
        (2,), n + 1, lambda i, k: (x[i, k], k), first_largest, (-np.inf, 1 << 40), lanes=8
    )
    return Workload([x], both), lambda x: [x.max(1), x.argmax(1)]
