"""Fourier transforms. A last axis holds a real part, and perhaps an imaginary one."""

from __future__ import annotations

import math

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.value import Value
from tuner.graph import assume
from tuner.graph.data import as_view, folded
from tuner.graph.operators import indexing, products
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.pointwise import mapped
from tuner.graph.sizes import axis_in, fixed, least
from tuner.graph.tensors import derived
from tuner.graph.view import View, compute, inverse
from tuner.runtime.memory import Array

# Up to this length, one product at full speed is faster than the passes of a factored transform.
_LONGEST_DIRECT = 512


class Fourier(Operator):
    """Along an `axis` that is cut or padded to `length`. If `onesided`, the spectrum is the first
    half of that of a real signal."""

    inverse: bool = False
    onesided: bool = False

    def define(self, x: View, length: Numbers | None = None, axis: Numbers | None = None) -> View:
        along = axis_in(axis[0] if axis else -2, x.ndim)
        if along == x.ndim - 1 or x.shape[-1] not in (1, 2):
            raise ModelError("its last axis must hold the parts of a number, and no signal")
        order = [*(n for n in range(x.ndim - 1) if n != along), along, x.ndim - 1]
        x, to_real = x.transpose(order), self.inverse and self.onesided
        n = length[0] if length else as_extent(2 * x.shape[-2] - 2) if to_real else x.shape[-2]
        assume.at_most(1, n)
        half = as_extent(n // 2 + 1)
        x = x.slice(x.ndim - 2, 0, least(x.shape[-2], half if to_real else n))
        if not self.inverse:
            return _transform(x, n, -1, half if self.onesided else n).transpose(inverse(order))
        signal = _transform(_mirrored(x, n) if to_real else x, n, 1, n, 1 if to_real else 2)
        return mapped(lambda total: total / n, signal, "div").transpose(inverse(order))


def _mirrored(x: View, n: Extent) -> View:
    """Most terms of half a spectrum stand for their conjugates too, whose real parts are equal."""
    x = x.simple()
    return compute(
        x.shape, lambda at: te.where((at[-2] == 0) | (at[-2] * 2 == n), x[at], x[at] * 2), "mirror"
    )


def _transform(x: View, n: Extent, sign: int, count: Extent, parts: int = 2) -> View:
    """The first `count` terms and `parts` of the transform of length `n` of [..., terms, parts]."""
    *outer, terms, given = x.shape
    factor = _factor(n) if isinstance(n, int) and n > _LONGEST_DIRECT else 1
    if factor == 1:
        basis = _rotations([terms, given, count, parts], n, sign, x.dtype)
        flat = x.reshape([*outer, terms * given]), basis.reshape([terms * given, count * parts])
        return products.matmul(*flat).reshape([*outer, count, parts])
    # Cooley and Tukey: transform the columns of a matrix, turn each term, and transform the rows.
    rows, columns, rank = factor, n // factor, len(outer)
    swap = [*range(rank), rank + 1, rank, rank + 2]
    x = indexing.padded(x.simple(), [*[(0, 0)] * rank, (0, n - terms), (0, 0)], 0, range(x.ndim))
    matrix = x.reshape([*outer, rows, columns, given]).transpose(swap)
    first = _transform(matrix, rows, sign, rows).simple()
    turns = _rotations([columns, 2, rows, 2], n, sign, x.dtype)

    def turned(at: list[Value]) -> Value:
        *each, row, column, part = at
        real, imaginary = (
            first[[*each, column, row, n]] * turns[[column, n, row, part]] for n in (0, 1)
        )
        return real + imaginary

    matrix = compute([*outer, rows, columns, 2], turned, "twiddle")
    second = _transform(matrix, columns, sign, columns, parts)
    return second.transpose(swap).reshape([*outer, n, parts]).slice(rank, 0, count)


def _factor(n: int) -> int:
    return next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)


def _rotations(shape: list[Extent], n: Extent, sign: int, dtype: str) -> View:
    """At [j, a, k, b], what part `a` of a number gives to part `b` when it turns by `jk / n`."""
    quarter = as_view(np.array(math.pi / 2))  # Reading a constant makes the stage one.

    def element(at: list[Value]) -> Value:
        j, a, k, b = at
        steps = (j * k % n * (4 * sign) + (a - b + 8) * n) % (4 * n)
        cosine = te.cos(te.cast(steps, "float64") * quarter[[]] / n)
        return te.cast(te.where(steps % (2 * n) == n, 0, cosine), dtype)

    return as_view(folded(compute(shape, element, "rotations")))


class ShortTimeFourier(Operator, onnx="STFT"):
    """Of [batch, samples, parts], in frames that start `step` apart. Real samples need no parts."""

    onesided: bool = True

    def define(
        self, x: View, step: Numbers, window: View | None = None, length: Numbers | None = None
    ) -> View:
        x = (x.reshape([*x.shape, 1]) if x.ndim == 2 else x).simple()
        if window is None and not length:
            raise ModelError("it has neither a window nor the length of a frame")
        (batch, samples, parts), (hop,) = x.shape, fixed(step)
        weights = window and window.simple()
        (n,) = weights.shape if weights else length or ()
        assume.same(n, length[0] if length else n, "the lengths of its window and of a frame")
        assume.at_most(1, hop)
        assume.at_most(n, samples)

        def element(at: list[Value]) -> Value:
            sample = x[[at[0], at[1] * hop + at[2], at[3]]]
            return sample * weights[[at[2]]] if weights else sample

        frames = compute([batch, (samples - n) // hop + 1, n, parts], element, "frames")
        return Fourier(onesided=self.onesided).define(frames)


class MelFilters(Operator):
    """[bins of a spectrum, bands]: triangles between edges that lie evenly on the mel scale."""

    dtype: str
    typed_by = (None,)

    def define(
        self, count: Numbers, length: Numbers, rate: Numbers, low: Numbers, high: Numbers
    ) -> View:
        bands, n, samples = fixed([*count, *length, *rate])
        shape = [n // 2 + 1, bands]

        def make() -> Array:
            first, last = 2595 * np.log10(1 + np.array([*low, *high], np.float64) / 700)
            mels = first + np.arange(bands + 2) * (last - first) / (bands + 2)
            edges = 700 * (10 ** (mels / 2595) - 1) * (n + 1) // samples
            bins, starts, peaks, ends = (
                np.arange(shape[0])[:, None],
                edges[:-2],
                edges[1:-1],
                edges[2:],
            )
            rising = (bins - starts) / np.maximum(peaks - starts, 1)
            falling = (ends - bins) / np.maximum(ends - peaks, 1)
            sides = np.where(bins < peaks, rising, falling).clip(0)
            return np.where(bins == peaks, 1, sides).astype(self.dtype)

        return View.of(derived(shape, self.dtype, [], make))
