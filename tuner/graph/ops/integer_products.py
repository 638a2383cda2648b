"""Products and convolutions of 8-bit tensors, summed exactly in `int32`.

    Σ (x - a)(w - b)  =  Σ x w  -  a Σ (w - b)  -  b Σ x

The first sum is of plain bytes, which `tensorize` takes. For weights the second is a constant, and
the third is mostly absent.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from registry.workload import te
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.value import Value
from tuner.graph.data import Data, as_array, as_view, folded
from tuner.graph.graph import Assumptions
from tuner.graph.ops import indexing, movement, products, reductions, windows
from tuner.graph.ops.pointwise import cast, pointwise
from tuner.graph.ops.quantized import Quantized, computed, dequantize, operand, unless_zero
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, derived
from tuner.graph.view import View


def matmul(x: Quantized, w: Quantized, bias: Data | Quantized | None = None) -> View | Quantized:
    """Scales and zeros may vary along the rows of `x` and the columns of `w`."""
    w = _signed(w)
    total = products.matmul(x.values, w.values)
    depth = x.values.shape[-1]

    def columns() -> Data:
        return _summed(w.values, [w.values.ndim - 2])

    return _corrected(
        total, x, w, bias, depth, columns, lambda: _summed(x.values, [x.values.ndim - 1])
    )


def conv(
    assume: Assumptions,
    x: Quantized,
    w: Quantized,
    bias: Data | Quantized | None,
    moves: Sequence[windows.Window],
    groups: int = 1,
) -> View | Quantized:
    """`x` has one scale and zero, and `w` may have one for each output channel."""
    # A depthwise filter is a few bytes, which no dot product takes.
    w, rank = _signed(w, may_widen=w.values.shape[1] == 1), x.values.ndim
    source = assume.sized(x.values, 1, w.values.shape[1] * groups)
    x = x._replace(zero=np.zeros((), source.dtype) if x.zero is None else x.zero)
    if any(move.before or move.after for move in moves):
        assert x.zero is not None
        pads = [(0, 0), (0, 0), *((move.before, move.after) for move in moves)]
        fill = operand(x.zero).reshape([])[[]]
        source = indexing.padded(source.simple(), pads, fill, [0, *range(2, rank), 1])
    moves = [move._replace(before=0, after=0) for move in moves]
    total = windows.conv(assume, source, w.values, None, moves, groups)

    def filters() -> Data:
        return movement.by_channel(_summed(w.values, range(1, rank)), rank)

    def patches() -> View:
        ones = np.ones((groups, *fixed(w.values.shape[1:])), np.int8)
        sums = windows.conv(assume, source, as_view(ones), None, moves, groups)
        batch, channels, *sizes = total.shape
        sums = sums.reshape([batch, groups, 1, *sizes])
        return sums.expand([batch, groups, channels // groups, *sizes]).reshape(total.shape)

    def by_channel(each: Data) -> Data:
        return movement.by_channel(each, rank) if each.ndim else each

    w = w._replace(scale=by_channel(w.scale), zero=None if w.zero is None else by_channel(w.zero))
    if isinstance(bias, Quantized):
        zero = None if bias.zero is None else by_channel(bias.zero)
        bias = Quantized(as_view(by_channel(bias.values)), by_channel(bias.scale), zero)
    elif bias is not None:
        bias = by_channel(bias)
    return _corrected(total, x, w, bias, product(w.values.shape[1:]), filters, patches)


def _corrected(
    total: View,
    x: Quantized,
    w: Quantized,
    bias: Data | Quantized | None,
    depth: Extent,
    sums_of_w: Callable[[], Data],
    sums_of_x: Callable[[], Data],
) -> View | Quantized:
    """The result stays in integers unless it has a bias of another scale."""
    scale, b = computed(operator.mul, x.scale, w.scale), unless_zero(w.zero)
    offset: Data | None = None
    if isinstance(bias, Quantized) and _adds_as_it_is(bias, scale):
        offset, bias = folded(bias.values), None
    if x.zero is not None:
        sums = sums_of_w()
        if b is not None:
            sums = computed(lambda s, z: s - _whole(z) * depth, sums, b)
        term = computed(lambda s, z: -_whole(z) * s, sums, x.zero)
        offset = term if offset is None else computed(operator.add, offset, term)
    if b is not None:
        total = pointwise(
            lambda t, s, z: t - _whole(z) * s, total, sums_of_x(), operand(b), name="sub"
        )
    if offset is not None:
        total = pointwise(operator.add, total, operand(offset), name="add")
    if scale.ndim:
        scale = movement.reshaped(scale, [*[1] * (total.ndim - scale.ndim), *scale.shape])
    if bias is None:
        return Quantized(total, scale)
    bias = folded(dequantize(bias)) if isinstance(bias, Quantized) else bias
    return pointwise(operator.add, dequantize(Quantized(total, scale)), bias, name="add")


def _adds_as_it_is(bias: Quantized, scale: Data) -> bool:
    if bias.values.dtype != "int32" or unless_zero(bias.zero) is not None:
        return False
    if isinstance(bias.scale, View) or isinstance(scale, View):
        return False
    return bias.scale is scale or bool(np.allclose(bias.scale, scale, rtol=1e-6, atol=0))


def _signed(w: Quantized, may_widen: bool = False) -> Quantized:
    """Weights as `int8`, and less their zeros if that fits. Unsigned ones are else moved by 128."""
    if not isinstance(w.values.base, Weight) or isinstance(w.zero, View):
        return w
    zero = np.zeros((), np.int16) if w.zero is None else w.zero.astype(np.int16)
    shift, dtype = np.full((), 128 * (w.values.dtype == "uint8"), np.int16), "int8"
    if (zero != shift).any():
        centred = as_array(w.values) - zero
        fits = np.array_equal(centred, centred.astype(dtype))
        if fits or may_widen:
            shift, dtype = zero, dtype if fits else "int16"
    if w.values.dtype == dtype and not shift.any():
        return w
    shape = fixed(w.values.shape)
    moved = derived(
        shape, dtype, [w.values.stored()], lambda x: (x.reshape(shape) - shift).astype(dtype)
    )
    return w._replace(values=View.of(moved), zero=np.asarray(zero - shift))


def _summed(x: View, axes: Iterable[int]) -> Data:
    """In `int32`, with the axes kept."""
    over = tuple(axes)
    if not x.base.constant:
        return reductions.total(cast(x, "int32"), over)
    shape, kept = fixed(x.shape), [1 if a in over else n for a, n in enumerate(x.shape)]
    sums = derived(
        kept, "int32", [x.stored()], lambda w: w.reshape(shape).sum(over, np.int32, keepdims=True)
    )
    return folded(View.of(sums))


def _whole(value: Value) -> Value:
    return te.cast(value, "int32")
