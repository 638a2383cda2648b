"""Convolutions of one group as products of rows, each of which is rounded by a scale of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from registry.schedule.rewrites import winograd
from registry.workload import te
from registry.workload.scalar.index import ceil_div, product
from registry.workload.scalar.value import Value
from tuner.graph.data import Data, sized
from tuner.graph.operators import indexing, windows
from tuner.graph.operators.base import Operator
from tuner.graph.operators.narrow import by_norms, by_rows
from tuner.graph.operators.windows import Sliding, Window
from tuner.graph.quantized import Quantized
from tuner.graph.sizes import fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, axis_of, compute, inverse
from tuner.runtime.memory import Array

_TILE, _SIDE = 4, 6


class PatchConv(Operator):
    """Each window is a row. The `codes` are [taps and channels, outputs], as `as_matrix` has them.
    With `seven_bits`, none is beyond 64."""

    window: Sliding
    seven_bits: bool = False

    def define(self, x: View, codes: View, scale: Data, bias: Data | None = None) -> View:
        kernel, w = self.window.kernel or (), Quantized(codes, scale)
        x = _channels_last(sized(x, 1, codes.shape[0] // math.prod(kernel)))
        moves = self.window.over(_channels_second(x).shape, kernel)
        # The scales and the codes each read their own patches, so that none is stored in floats.
        rows, again = _patches(x, moves), _patches(x, moves)
        if codes.dtype == "int16":
            result = by_norms.matmul(rows, w, again)
        else:
            result = by_rows.matmul(rows, w, again, seven_bits=self.seven_bits)
        return windows.plus_bias(_channels_second(result), bias)


def as_matrix(w: View) -> View:
    shape = fixed(w.shape)

    def matrix(array: Array) -> Array:
        return np.moveaxis(array.reshape(shape), (0, 1), (-1, -2)).reshape(-1, shape[0])

    return View.of(derived([math.prod(shape[1:]), shape[0]], w.dtype, [w.stored()], matrix))


def _patches(x: View, moves: Sequence[Window]) -> View:
    """[batch, places..., taps and channels]"""
    moves = [windows.fitted(move, size) for move, size in zip(moves, x.shape[1:], strict=False)]
    counts = [windows.positions(m, size)[0] for m, size in zip(moves, x.shape[1:], strict=False)]
    pads, rank = [(0, 0), *((move.before, move.after) for move in moves), (0, 0)], len(moves)
    if any(map(any, pads)):
        x = indexing.padded(x.simple(), pads, 0, range(x.ndim))
    if all(move.taps == 1 for move in moves):
        for axis, (move, count) in enumerate(zip(moves, counts, strict=True), 1):
            x = x.slice(axis, 0, count, move.stride)
        return x
    x = x.simple()

    def element(at: list[Value]) -> Value:
        steps = zip(at[1 : 1 + rank], at[1 + rank : -1], moves, strict=True)
        return x[[at[0], *(i * m.stride + tap * m.dilation for i, tap, m in steps), at[-1]]]

    row = [*(move.taps for move in moves), x.shape[-1]]
    patches = compute([x.shape[0], *counts, *row], element, "patches")
    return patches.reshape([x.shape[0], *counts, product(row)])


class TiledConv(Operator):
    """Winograd's F(4×4, 3×3), with its products in `int16`. The `codes` are [36, channels,
    outputs], as `as_tiles` has them.

    A row of a transformed tile is scaled by a bound on its norm, which follows from the norms of
    the pixels. So it is rounded as it is made. What is not finite spoils every tile that reads it.
    """

    window: Sliding

    def define(self, x: View, codes: View, scale: View, bias: Data | None = None) -> View:
        x = sized(x, 1, codes.shape[1])
        moves = list(map(windows.fitted, self.window.over(x.shape, (3, 3)), x.shape[2:]))
        x = _channels_last(x).simple()
        batch, *sizes, channels = x.shape
        places = [windows.positions(move, size)[0] for move, size in zip(moves, sizes, strict=True)]
        down, across = (ceil_div(n, _TILE) for n in places)
        ends = zip(moves, (down, across), sizes, strict=True)
        pads = [(0, 0), *((m.before, n * _TILE + 2 - m.before - size) for m, n, size in ends)]

        is_dynamic = not isinstance(down * across, int)  # Reads are then not proved in range.

        def pixels(image: View, p: Value, *rest: Value) -> Callable[[Sequence[int]], Value]:
            row, column = p // te.maximum(across, 1), p % te.maximum(across, 1)
            n, row = row // te.maximum(down, 1), row % te.maximum(down, 1)
            image = replace(image, assumed=frozenset(range(3 * is_dynamic)))
            return lambda at: image[[n, row * _TILE + at[0], column * _TILE + at[1], *rest]]

        tiles = [batch * down * across, _SIDE, _SIDE]
        norms = indexing.padded(by_norms.norms(x), pads, 0, range(3))
        absolute = np.abs(winograd.transforms(_TILE).input).tolist()
        bounds = compute(tiles, lambda at: _tile(absolute, at[1:], pixels(norms, at[0])), "bound")
        steps, factors = by_norms.steps(bounds)
        image = indexing.padded(x, [*pads, (0, 0)], 0, range(4))

        def code(at: list[Value]) -> Value:
            value = _tile(winograd.transforms(_TILE).input, at[1:3], pixels(image, at[0], at[3]))
            return by_norms.code(value, factors[[*at[:3], 0]])

        rows, k = compute([*tiles, channels], code, "quantize"), te.reduce_axis(channels)
        outputs = codes.shape[2]
        w, columns = (
            codes.reshape([_SIDE, _SIDE, channels, outputs]),
            scale.reshape([_SIDE, _SIDE, outputs]),
        )
        sums = compute(
            [*tiles, outputs],
            lambda at: te.sum(rows[[*at[:3], k]] * w[[*at[1:3], k, at[3]]], k),
            "matmul",
        )
        real = compute(
            sums.shape,
            lambda at: by_norms.scaled(sums[at], columns[at[1:]], steps[[*at[:3], 0]]),
            "dequantize",
        )
        squares = compute(
            [tiles[0], _TILE, _TILE, outputs],
            lambda at: _tile(
                winograd.transforms(_TILE).output, at[1:3], lambda i: real[[at[0], *i, at[3]]]
            ),
            "conv",
        )

        squares = replace(squares, assumed=frozenset(range(is_dynamic)))

        def pixel(at: list[Value]) -> Value:
            n, h, w, f = at
            return squares[[(n * down + h // _TILE) * across + w // _TILE, h % _TILE, w % _TILE, f]]

        result = compute([batch, *places, outputs], pixel, "untile")
        return windows.plus_bias(_channels_second(result), bias)


def takes_tiles(moves: Sequence[Window]) -> bool:
    return [move[:3] for move in moves] == [(3, 1, 1)] * 2


def as_tiles(w: View) -> View:
    outputs, channels = fixed(w.shape[:2])
    matrix = np.kron(*[np.array(winograd.transforms(_TILE).filter, np.float32)] * 2)

    def transformed(array: Array) -> Array:
        taps = array.reshape(outputs, channels, 9).transpose(2, 1, 0).reshape(9, -1)
        return np.asarray(matrix @ taps).reshape(-1, channels, outputs)

    return View.of(derived([_SIDE**2, channels, outputs], "float32", [w.stored()], transformed))


def _tile(
    matrix: winograd.Matrix, sides: Sequence[Value], read: Callable[[Sequence[int]], Value]
) -> Value:
    return Value(
        winograd.transformed_tile(
            matrix, list(map(axis_of, sides)), lambda at: read(at).expr, fuses=False
        )
    )


def _channels_last(x: View) -> View:
    return x.transpose(windows.channels_last(x))


def _channels_second(x: View) -> View:
    return x.transpose(inverse(windows.channels_last(x)))
