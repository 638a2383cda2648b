"""Convolutions of one group as products of rows, each of which is rounded by a scale of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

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

        # Tiles are numbered along one axis, unless that would take divisions by a dynamic size.
        is_flat = isinstance(down * across, int)
        grid = [batch * down * across] if is_flat else [batch, down, across]

        def pixels(image: View, at: list[Value], *rest: Value) -> Callable[[Sequence[int]], Value]:
            if is_flat:
                row, column = at[0] // te.maximum(across, 1), at[0] % te.maximum(across, 1)
                at = [row // te.maximum(down, 1), row % te.maximum(down, 1), column]
            n, row, column = at
            return lambda i: image[[n, row * _TILE + i[0], column * _TILE + i[1], *rest]]

        tiles, matrices = [*grid, _SIDE, _SIDE], winograd.transforms(_TILE)
        norms = indexing.padded(by_norms.norms(x), pads, 0, range(3))
        absolute = np.abs(matrices.input).tolist()
        bounds = compute(
            tiles, lambda at: _tile(absolute, at[-2:], pixels(norms, at[:-2])), "bound"
        )
        steps, factors = by_norms.steps(bounds)
        image = indexing.padded(x, [*pads, (0, 0)], 0, range(4))

        def code(at: list[Value]) -> Value:
            value = _tile(matrices.input, at[-3:-1], pixels(image, at[:-3], at[-1]))
            return by_norms.code(value, factors[[*at[:-1], 0]])

        rows, k = compute([*tiles, channels], code, "quantize"), te.reduce_axis(channels)
        outputs = codes.shape[2]
        w, columns = (
            codes.reshape([_SIDE, _SIDE, channels, outputs]),
            scale.reshape([_SIDE, _SIDE, outputs]),
        )
        sums = compute(
            [*tiles, outputs],
            lambda at: te.sum(rows[[*at[:-1], k]] * w[[*at[-3:-1], k, at[-1]]], k),
            "matmul",
        )
        real = compute(
            sums.shape,
            lambda at: by_norms.scaled(sums[at], columns[at[-3:]], steps[[*at[:-1], 0]]),
            "dequantize",
        )
        squares = compute(
            [*grid, _TILE, _TILE, outputs],
            lambda at: _tile(matrices.output, at[-3:-1], lambda i: real[[*at[:-3], *i, at[-1]]]),
            "conv",
        )

        def pixel(at: list[Value]) -> Value:
            n, h, w, f = at
            tile = [n, h // _TILE, w // _TILE]
            tile = [(n * down + tile[1]) * across + tile[2]] if is_flat else tile
            return squares[[*tile, h % _TILE, w % _TILE, f]]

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
