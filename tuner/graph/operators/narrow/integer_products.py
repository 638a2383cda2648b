"""Products and convolutions of 8-bit tensors, summed exactly in `int32`.

    Σ (x - a)(w - b)  =  Σ x w  -  a Σ (w - b)  -  b Σ x

The first sum is of plain bytes, which `tensorize` takes. For weights the second is a constant, and
the third is mostly absent.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from registry.workload import te
from registry.workload.ops import joining
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import define
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_array,
    as_view,
    by_channel,
    folded,
    reshaped,
    sized,
)
from tuner.graph.operators import products, reductions, windows
from tuner.graph.pointwise import Function, cast, pointwise
from tuner.graph.quantized import Quantized, computed, dequantize, operand, unless_zero, with_scales
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, byte_size, derived
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

_MOST = 2**31 - 1
SEVEN_BITS, _LEAST_BOUNDED = 64, 256


def whole(values: View, zero: Data | None, axis: int) -> Quantized:
    """Bytes that stand for integers. A whole scale marks them."""
    return with_scales(values, np.ones((), np.int32), zero, axis)


def sums_fit(w: Quantized, depth: Extent) -> bool:
    """Whether sums of so many products of bytes may be taken in `int32`. Longer ones are in floats.

    A dynamic depth is assumed to fit, and a call at which it does not gets a model of its own.
    """
    most = _MOST // _largest_term(w)
    if w.is_whole or bounds(depth)[0] > most:
        return w.is_whole
    assume.at_most(depth, most)
    return True


def _largest_term(w: Quantized) -> int:
    return 255 * (128 if w.values.dtype == "int8" and unless_zero(w.zero) is None else 255)


def matmul(x: Quantized, w: Quantized, bias: Data | Quantized | None = None) -> View | Quantized:
    """Scales and zeros may vary along the rows of `x` and the columns of `w`."""
    w = _signed(w)
    total = products.matmul(x.values, _bounded(w.values))
    depth = x.values.shape[-1]

    def columns() -> Data:
        return summed(w.values, [w.values.ndim - 2])

    def rows() -> Data:
        return summed(x.values, [x.values.ndim - 1])

    return _corrected(total, x, w, bias, depth, columns, rows)


def conv(
    x: Quantized,
    w: Quantized,
    bias: Data | Quantized | None,
    moves: Sequence[windows.Window],
    groups: int = 1,
) -> View | Quantized:
    """`x` has one scale and zero, and `w` may have one for each output channel."""
    # A depthwise filter is a few bytes, which no dot product takes.
    w, rank = _signed(w, may_widen=w.values.shape[1] == 1), x.values.ndim
    source = sized(x.values, 1, w.values.shape[1] * groups)
    x = x._replace(values=source, zero=np.zeros((), source.dtype) if x.zero is None else x.zero)
    source, moves = padded(x, moves)
    total = windows.conv(
        source, _bounded(w.values) if groups == 1 else w.values, None, moves, groups
    )

    def filters() -> Data:
        return by_channel(summed(w.values, range(1, rank)), rank)

    def patches() -> View:
        ones = np.ones((groups, *fixed(w.values.shape[1:])), np.int8)
        sums = windows.conv(source, as_view(ones), None, moves, groups)
        return by_group(sums, total.shape[1])

    zero = None if w.zero is None else _by_channel(w.zero, rank)
    w, bias = w._replace(scale=_by_channel(w.scale, rank), zero=zero), _bias_by_channel(bias, rank)
    return _corrected(total, x, w, bias, product(w.values.shape[1:]), filters, patches)


def padded(x: Quantized, moves: Sequence[windows.Window]) -> tuple[View, list[windows.Window]]:
    """`x` with its zero as the padding of these windows, and the windows without it."""
    pads = [(move.before, move.after) for move in moves]
    source = _with_zeros(x, pads) if any(map(any, pads)) else x.values
    return source, [move._replace(before=0, after=0) for move in moves]


def by_group(each: View, channels: Extent) -> View:
    """[batch, groups, ...] with a group's element repeated for each of its channels."""
    batch, groups, *sizes = each.shape
    repeated = each.reshape([batch, groups, 1, *sizes])
    repeated = repeated.expand([batch, groups, channels // groups, *sizes])
    return repeated.reshape([batch, channels, *sizes])


def conv_transpose(
    x: Quantized,
    w: Quantized,
    bias: Data | Quantized | None,
    moves: Sequence[windows.Window],
    extras: Sequence[int],
) -> View | Quantized | None:
    """As `conv`, with one group. None unless the weights, less their zeros, are constant bytes."""
    w, rank = _signed(w), x.values.ndim
    if not w.values.base.constant or unless_zero(w.zero) is not None:
        return None
    source = sized(x.values, 1, w.values.shape[0])
    x = x._replace(values=source, zero=unless_zero(x.zero))
    total, phases = transposed(x, w.values, moves, extras)
    w, depth = w._replace(scale=_by_channel(w.scale, rank), zero=None), depth_of(w.values, 1)
    add = pointwise if x.zero is None else by_phase
    return _corrected(total, x, w, _bias_by_channel(bias, rank), depth, lambda: phases, add=add)


def depth_of(filters: View, outputs: int) -> Extent:
    """The most terms that a sum has, of a convolution whose results lie along that axis."""
    return product(size for axis, size in enumerate(filters.shape) if axis != outputs)


def transposed(
    x: Quantized,
    w: View,
    moves: Sequence[windows.Window],
    extras: Sequence[int],
) -> tuple[View, Data]:
    """The sums of a transposed convolution, and those of its weights for `by_phase`.

    `x` is padded with its zero as far as any tap reaches. Which taps meet it then depends only on
    a position's phase in the stride, and so does the sum of their weights.
    """
    source = x.values
    if x.zero is not None:
        pads = [
            (
                max(m.span - 1 - m.before, 0) // m.stride,
                max(m.span - 1 - m.after + e, 0) // m.stride,
            )
            for m, e in zip(moves, extras, strict=True)
        ]
        source = _with_zeros(x, pads)
        moves = [
            m._replace(before=m.before + front * m.stride, after=m.after + back * m.stride)
            for m, (front, back) in zip(moves, pads, strict=True)
        ]
    total = windows.conv_transpose(source, w, None, moves, extras)
    return total, _summed_by_phase(w, moves)


def by_phase(function: Function, total: View, phases: View, *others: View, name: str) -> View:
    """As `pointwise`, but `phases` repeats along the spatial axes."""
    spread = [x.expand(total.shape) for x in others]

    def element(at: list[Value]) -> Operand:
        phase = (i % n for i, n in zip(at[2:], phases.shape[2:], strict=True))
        return function(total[at], phases[[0, at[1], *phase]], *(x[at] for x in spread))

    return compute(total.shape, element, name, total.order)


def _with_zeros(x: Quantized, pads: Sequence[tuple[int, int]]) -> View:
    """Padded along the spatial axes. Each image may have its own zero. Channels come last."""
    assert x.zero is not None
    values, zero, amounts = x.values.simple(), operand(x.zero), [(0, 0), (0, 0), *pads]

    def element(at: list[Value]) -> Value:
        fill = zero[[at[0] if size != 1 else 0 for size in zero.shape]]
        return joining.filled(values, amounts, fill, at)

    order = [0, *range(2, values.ndim), 1]
    return compute(joining.padded_shape(values, amounts), element, "pad", order)


def _summed_by_phase(w: View, moves: Sequence[windows.Window]) -> Data:
    """[1, outputs, phases...] from the weights of a transposed convolution."""
    shape = fixed(w.shape)
    kept = [1, shape[1], *(move.stride for move in moves)]

    def sums(array: Array) -> Array:
        taps, table = array.reshape(shape).sum(0, np.int32), np.zeros(kept, np.int32)
        for tap in np.ndindex(*shape[2:]):
            phase = (
                (r * m.dilation - m.before) % m.stride for r, m in zip(tap, moves, strict=True)
            )
            np.moveaxis(table[0], 0, -1)[tuple(phase)] += taps[:, *tap]
        return table

    return folded(View.of(derived(kept, "int32", [w.stored()], sums)))


def _by_channel(each: Data, rank: int) -> Data:
    return by_channel(each, rank) if each.ndim else each


def _bias_by_channel(bias: Data | Quantized | None, rank: int) -> Data | Quantized | None:
    if not isinstance(bias, Quantized):
        return None if bias is None else _by_channel(bias, rank)
    zero = None if bias.zero is None else _by_channel(bias.zero, rank)
    return Quantized(as_view(_by_channel(bias.values, rank)), _by_channel(bias.scale, rank), zero)


def _corrected(
    total: View,
    x: Quantized,
    w: Quantized,
    bias: Data | Quantized | None,
    depth: Extent,
    sums_of_w: Callable[[], Data],
    sums_of_x: Callable[[], Data] | None = None,
    add: Callable[..., View] = pointwise,
) -> View | Quantized:
    """The result stays in integers unless it has a bias that cannot join them.

    A sum has `depth` terms. `sums_of_x` is needed if `w` may have a zero.
    """
    scale, b = computed(operator.mul, x.scale, w.scale), unless_zero(w.zero)
    offset: Data | None = None
    if isinstance(bias, Quantized) and _adds_as_it_is(bias, scale, depth * _largest_term(w)):
        offset, bias = folded(bias.values), None
    if x.zero is not None:
        sums = sums_of_w()
        if b is not None:
            sums = computed(lambda s, z: s - _whole(z) * depth, sums, b)
        term = computed(lambda s, z: -_whole(z) * s, sums, x.zero)
        offset = term if offset is None else computed(operator.add, offset, term)
    if sums_of_x and b is not None:
        total = pointwise(
            lambda t, s, z: t - _whole(z) * s, total, sums_of_x(), operand(b), name="sub"
        )
    if offset is not None:
        total = add(operator.add, total, operand(offset), name="add")
    if scale.ndim:
        scale = reshaped(scale, [*[1] * (total.ndim - scale.ndim), *scale.shape])
    if bias is None:
        return Quantized(total, scale)
    bias = folded(dequantize(bias)) if isinstance(bias, Quantized) else bias
    return pointwise(operator.add, dequantize(Quantized(total, scale)), bias, name="add")


def _adds_as_it_is(bias: Quantized, scale: Data, largest_sum: Extent) -> bool:
    """A channel whose weights are nearly 0 has a tiny scale, and so a bias that fills `int32`."""
    if bias.values.dtype != "int32" or unless_zero(bias.zero) is not None:
        return False
    if isinstance(bias.scale, View) or isinstance(scale, View) or not bias.values.base.constant:
        return False
    largest = np.abs(as_array(bias.values).astype(np.int64)).max(initial=0)
    if int(largest) + bounds(largest_sum)[1] > _MOST:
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


def _bounded(w: View) -> View:
    """Weights of seven bits, as `reduce_range` makes them, are clipped to those. That changes none,
    and tells a schedule that it may use an instruction which would saturate on eight."""
    base = w.base
    if not isinstance(base, Weight) or base.dtype != "int8" or byte_size(base) < _LEAST_BOUNDED:
        return w
    if (values := base.read()).min() < -SEVEN_BITS or values.max() > SEVEN_BITS:
        return w
    return in_seven_bits(w)


def in_seven_bits(w: View) -> View:
    base = w.base

    def clipped(*at: Value) -> Value:
        return te.minimum(te.maximum(base[at], -SEVEN_BITS), SEVEN_BITS)

    return replace(w, base=define(base.shape, clipped, "clip"))


def summed(x: View, axes: Iterable[int]) -> Data:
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
