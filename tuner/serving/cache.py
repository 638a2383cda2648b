"""The part of a session's state that grows in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tuner.runtime.memory import Array, aligned_zeros
from tuner.runtime.program import DEVICE_ALIGNMENT
from tuner.serving.blueprint import Growth
from tuner.serving.entry import Entry
from tuner.serving.executor import Executor
from tuner.serving.rows import Order, move_rows


class Cache:
    """One block of the back end's memory, in which each state has the length `room` on its axis.
    `entry` runs the model on it, and its frame says how much is filled."""

    def __init__(
        self, executor: Executor, growths: Sequence[Growth], arrays: Mapping[str, Array], room: int
    ) -> None:
        self.room, self.entry, plan = room, Entry(executor, growths), executor.plan
        self._ports, frame = {x.past: plan.inputs[x.past] for x in growths}, self.entry.frame
        alike = defaultdict(list)
        for x in growths:
            old, new = plan.inputs[x.past].argument, plan.outputs[x.present].argument
            alike[old.shape, old.dtype, new.shape, x.axis].append(x)
        self._stacks, size = list[_Stack](), 0
        for members in alike.values():
            self._stacks.append(_Stack(members, arrays[members[0].past], room, size))
            size += self._stacks[-1].step * len(members)

        self._block = aligned_zeros((size,), "uint8")
        address, self._buffer = executor.device.address_of(self._block), None
        if address is None:
            self._buffer = executor.device.allocate(size)
            address = self._buffer.address
        frame[plan.room] = room
        for stack in self._stacks:
            for n, x in enumerate(stack.members):
                past, present = self._ports[x.past], plan.outputs[x.present]
                frame[past.shape] = arrays[x.past].shape
                frame[[past.address, present.address]] = address + stack.start + n * stack.step
        for name, view in self._views().items():
            view[...] = arrays[name]
        self._upload()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape_of(name) for name in self._ports}

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.entry.frame[self._ports[name].shape].tolist())

    def arrays(self) -> dict[str, Array]:
        self._download()
        return self._views()

    def can_hold(self, rows: int) -> bool:
        """So many on the first axis of each state."""
        return all(x.axis > 0 and rows <= x.shape[0] for x in self._stacks)

    def reorder(self, order: Order) -> None:
        self._download()
        for stack in self._stacks:
            stack.reorder(self._block, order, self.shape_of(stack.members[0].past)[stack.axis])
        self.entry.frame[[port.shape.start for port in self._ports.values()]] = len(order)
        self._upload()

    def _views(self) -> dict[str, Array]:
        return {
            x.past: whole[*map(slice, self.shape_of(x.past))]
            for stack in self._stacks
            for x, whole in zip(stack.members, stack.within(self._block), strict=True)
        }

    def _download(self) -> None:
        if self._buffer:
            self._buffer.read(self._block)

    def _upload(self) -> None:
        if self._buffer:
            self._buffer.write(self._block)


class _Stack:
    """States of one `shape`, which lie `step` bytes apart, so that one copy serves them all.

    Beams mostly share their start. `_shared` has for each two rows how much they are known to.
    """

    def __init__(self, members: Sequence[Growth], first: Array, room: int, start: int) -> None:
        self.members, self.axis, self.start = members, members[0].axis, start
        self.shape = (*first.shape[: self.axis], room, *first.shape[self.axis + 1 :])
        self._dtype, size = first.dtype, math.prod(self.shape) * first.itemsize
        self.step = size + -size % DEVICE_ALIGNMENT
        self._shared: Array | None = None
        self._is_rewritten = any(x.is_rewritten for x in members)

    def within(self, block: Array) -> Array:
        """With a new first axis, for the members."""
        inner = (math.prod(self.shape[n + 1 :]) for n in range(len(self.shape)))
        strides = (self.step, *(n * self._dtype.itemsize for n in inner))
        shape = (len(self.members), *self.shape)
        return np.ndarray(shape, self._dtype, block.data, self.start, strides)

    def reorder(self, block: Array, order: Order, length: int) -> None:
        shared = np.zeros((self.shape[0],) * 2, int) if self._shared is None else self._shared
        np.fill_diagonal(shared, length)
        starts = [int(shared[x]) if x[0] < len(shared) else 0 for x in enumerate(order)]
        rows = np.moveaxis(self.within(block), (1, 1 + self.axis), (0, 1))
        move_rows(order, lambda row, new: rows[row, starts[new] : length])
        self._shared = shared[np.ix_(order, order)] * (not self._is_rewritten)
