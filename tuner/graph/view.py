"""A tensor as the model sees it, apart from how it lies in memory.

Transposing, reshaping, slicing and broadcasting only change a view. A convolution asks for its
input with the channels last and returns a view that has them second again, and other operators
write in the order of what they read. That is all the layout planning there is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent, Index, Var, as_extent, product
from registry.workload.scalar.value import Operand, Value, as_value
from registry.workload.tensor import define
from tuner.graph import assume
from tuner.graph.sizes import Shape, is_sum, quotient, typical
from tuner.graph.tensors import alias


class Digit(NamedTuple):
    """`extent` steps of `stride` along an axis of the base, or along none if it is broadcast."""

    extent: Extent
    axis: int | None
    stride: Extent = 1


@dataclass(frozen=True)
class View:
    """Each of its axes counts through some digits, the outermost first.

    `assumed` lists the base's axes on which it is in range, though its indices do not prove it.
    """

    base: Tensor
    axes: tuple[tuple[Digit, ...], ...]
    offsets: Shape
    assumed: frozenset[int] = frozenset()

    @staticmethod
    def of(tensor: Tensor) -> View:
        axes = tuple((Digit(size, axis),) for axis, size in enumerate(tensor.shape))
        return View(tensor, axes, (0,) * len(axes))

    @cached_property
    def shape(self) -> Shape:
        return tuple(product(digit.extent for digit in digits) for digits in self.axes)

    @property
    def dtype(self) -> str:
        return self.base.dtype

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory. One that lies nowhere stays behind its neighbour."""
        places = [(-1, 0)]
        for digits in self.axes:
            real = [(d.axis, -abs(typical(d.stride))) for d in digits if d.axis is not None]
            places.append(real[-1] if real else places[-1])
        return sorted(range(self.ndim), key=lambda axis: places[axis + 1])

    def transpose(self, order: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Sequence[Extent]) -> View:
        """Broadcast to `shape`."""
        missing = len(shape) - self.ndim
        if missing < 0:
            raise ModelError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        axes = []
        for digits, own, size in zip(
            ((),) * missing + self.axes, (1,) * missing + self.shape, shape, strict=True
        ):
            if own != 1:
                assume.same(size, own, "the sizes of an axis")
            axes.append(digits if own == size else (Digit(size, None),))
        return replace(self, axes=tuple(axes))

    def slice(self, axis: int, start: Extent, count: Extent, step: Extent = 1) -> View:
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        view = self if len(self.axes[axis]) <= 1 else self.simple()
        size, along, stride = view.axes[axis][0] if view.axes[axis] else Digit(1, None)
        offsets, assumed = list(view.offsets), view.assumed
        if along is not None:
            offsets[along] = as_extent(offsets[along] + start * stride)
            if not all(isinstance(n, int) for n in (start, count, size)):
                assumed |= {along}
        digits = (Digit(count, along, as_extent(stride * step)),)
        axes = (*view.axes[:axis], digits, *view.axes[axis + 1 :])
        return View(view.base, axes, tuple(offsets), assumed)

    def reshape(self, shape: Sequence[Extent]) -> View:
        if tuple(shape) == self.shape:
            return self
        if product(shape) != product(self.shape):
            raise ModelError(f"the elements of {list(self.shape)} do not fill {list(shape)}")
        if 0 in shape:
            return View.of(define(shape, lambda *_: te.cast(0, self.dtype), "empty"))
        axes = _regrouped([digit for digits in self.axes for digit in digits], shape)
        if axes is None:
            return View.of(alias(self._shared, shape))
        # That `i * w + j < h * w` is proved only where `w` is a single term.
        unproved = {d.axis for ds in axes for d in ds if d.axis is not None and is_sum(d.stride)}
        return replace(self, axes=axes, assumed=self.assumed | unproved)

    def split_digits(self) -> View:
        """The view with an axis for each digit."""
        return replace(self, axes=tuple((digit,) for digits in self.axes for digit in digits))

    def simple(self) -> View:
        """The same elements with at most one digit an axis, so that reads need no division."""
        return self if all(len(digits) <= 1 for digits in self.axes) else self._copied

    def readable(self) -> View:
        """As `simple`, but an axis that only repeats each element is left to be read by division.

        So heads that share their keys read them where they lie.
        """
        inner = (digit for digits in self.axes for digit in digits[1:])
        repeats = all(digit.axis is None and isinstance(digit.extent, int) for digit in inner)
        return self if repeats and 0 not in self.shape else self.simple()

    @cached_property
    def _copied(self) -> View:
        """Kept, so that all the readers of a view share one copy."""
        order = self.order
        ordered = self.transpose(order)
        return View.of(alias(ordered.stored(), ordered.shape)).transpose(inverse(order))

    def stored(self) -> Tensor:
        """A tensor, of any shape, that holds these elements in row-major order."""
        digits = [digit for digits in self.axes for digit in digits]
        whole = not any(offset != 0 for offset in self.offsets) and _joined(digits) == _joined(
            [Digit(size, axis) for axis, size in enumerate(self.base.shape)]
        )
        parts = self.split_digits()
        return self.base if whole else define(parts.shape, lambda *at: parts[at], "copy")

    @cached_property
    def _shared(self) -> Tensor:
        return self.stored()

    def in_memory(self) -> View:
        """The same view, which no kernel shares with the one that computes it."""
        if self.base.body is None or self.base.constant:
            return self
        return replace(self, base=alias(self.base, self.base.shape))

    def tensor(self) -> Tensor:
        """A tensor of exactly this shape."""
        if self.shape == self.base.shape and self.stored() is self.base:
            return self.base
        if any(len(digits) > 1 for digits in self.axes):
            return alias(self._shared, self.shape)
        return define(self.shape, lambda *at: self[at], "view")

    def __getitem__(self, at: Sequence[Operand]) -> Value:
        """One element of a readable view."""
        indices = [as_value(offset) for offset in self.offsets]
        for digits, position in zip(self.axes, at, strict=True):
            assert all(digit.axis is None for digit in digits[1:])
            if digits and digits[0].axis is not None:
                step = as_value(position) // product(digit.extent for digit in digits[1:])
                indices[digits[0].axis] += step * digits[0].stride
        inside = as_value(True)
        for axis in sorted(self.assumed):
            inside &= (indices[axis] >= 0) & (indices[axis] < self.base.shape[axis])
        return te.where(inside, self.base[tuple(indices)], te.cast(0, self.dtype))


def compute(
    shape: Sequence[Extent],
    element: Callable[[list[Value]], Operand],
    name: str,
    order: Sequence[int] | None = None,
) -> View:
    """A new stage, whose axes lie in memory in `order`."""
    order = range(len(shape)) if order is None else order
    back = inverse(order)
    stage = define([shape[a] for a in order], lambda *at: element([at[p] for p in back]), name)
    return View.of(stage).transpose(back)


def axis_of(position: Value) -> Var:
    """The axis behind one of the positions that `compute` hands to an element."""
    assert isinstance(position.expr, Index) and position.expr.var
    return position.expr.var


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _joined(digits: Sequence[Digit]) -> list[Digit]:
    """Without digits of one step, and with neighbours that walk an axis evenly as one."""
    joined: list[Digit] = []
    for digit in digits:
        if digit.extent == 1:
            continue
        last = joined[-1] if joined else None
        if last and (last.axis, last.stride) == (digit.axis, digit.stride * digit.extent):
            digit = digit._replace(extent=joined.pop().extent * digit.extent)
        joined.append(digit)
    return joined


def _regrouped(
    digits: Sequence[Digit], shape: Sequence[Extent]
) -> tuple[tuple[Digit, ...], ...] | None:
    """The digits dealt out to the axes of `shape`, or None if one would have to be cut unevenly."""
    left = _joined(digits)[::-1]
    axes = []
    for size in shape:
        taken = []
        while size != 1:
            if not left:
                return None
            digit = left.pop()
            if (rest := quotient(size, digit.extent)) is not None:
                taken.append(digit)
                size = rest
            elif (rest := quotient(digit.extent, size)) is not None:
                taken.append(Digit(size, digit.axis, digit.stride * rest))
                left.append(digit._replace(extent=rest))
                size = 1
            else:
                return None
        axes.append(tuple(taken))
    # A batch of one keeps its axis, so that its workloads are of one family with larger batches.
    if digits and axes and digits[0].extent == 1 and not axes[0]:
        axes[0] = (digits[0],)
    return tuple(axes)
