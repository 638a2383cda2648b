"""A model's routine as steps, whose tapes work out sizes and find memory in mid-call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import Extent, as_index
from registry.workload.validate import MAX_ELEMENTS
from tuner.runtime.device import WORKSPACE, Step
from tuner.runtime.memory import Array
from tuner.runtime.program import Sizes, sized_shape
from tuner.runtime.tape import Number, Tape
from tuner.serving.blueprint import Blueprint, Requirement
from tuner.serving.controls import (
    Assign,
    Choice,
    Draw,
    Inside,
    Item,
    Measure,
    Repeat,
    Routine,
    Swap,
    late_dims,
)

_WORKSPACE_BLOCK = 0
_DRAWS = 1 << 31  # Their count is a size, so it wraps here.


class Needs(NamedTuple):
    """Of one call, in bytes. The `workspace` is None if the arena has room for it."""

    result: Extent
    workspace: Number | None


class Pause(NamedTuple):
    """A step that calls no kernel, with the item that it serves."""

    step: Step
    item: Item | None


class Counter(NamedTuple):
    """A `word` that counts the draws of random numbers, and the register that has its address."""

    register: int
    seed: int | None
    word: Array


class Course:
    """`steps` has a call's position, or else a pause. `dims` gains the late dimensions.

    `prepare` records the choice of a call's variant, and tells what the call needs.
    """

    def __init__(
        self,
        tape: Tape,
        blueprint: Blueprint,
        dims: MutableMapping[str, Number],
        places: Sequence[int],
        prepare: Callable[[int], Needs],
    ) -> None:
        self._tape, self._calls, self._places = tape, blueprint.calls, places
        self._dims, self._prepare = dims, prepare
        self._positions: dict[int, list[int]] = {}
        for n, call in enumerate(blueprint.calls):
            self._positions.setdefault(call.layer, []).append(n)
        dims.update({name: tape.register() for name in late_dims(blueprint.routine)})
        # In registers, since two buffers may trade their blocks.
        self._blocks = {x: tape.register(1 + n) for x, n in blueprint.buffers.blocks.items()}
        self._inside: dict[int, Inside] = {}
        self.steps: list[int | Pause] = []
        self.counters: list[Counter] = []
        self._record(blueprint.routine)

    def pause(self, item: Item | None = None) -> int:
        """Makes a step of the instructions since the last one, and returns its position."""
        never = self._tape.number(0)
        self.steps.append(Pause(Step((), never, {}, never, self._tape.cut()), item))
        return len(self.steps) - 1

    def _record(self, routine: Routine) -> None:
        for item in routine:
            match item:
                case int():
                    self._layer(item)
                case Choice():
                    self._choice(item)
                case Repeat():
                    self._repeat(item)
                case _:
                    self._control(item)
                    self.pause(item)

    def _layer(self, layer: int) -> None:
        for position in self._positions[layer]:
            needs, result = self._prepare(position), self._calls[position].places[-1]
            if inside := self._inside.get(result):
                offset = self._sized(inside.offset)
                start = self._reserve(inside.other, offset + self._sized(needs.result))
                self._tape.copy(start + offset, self._places[result])
            elif result in self._blocks:
                self._reserve(result, self._sized(needs.result))
            if needs.workspace is not None:
                workspace = self._tape.effect("reserve", _WORKSPACE_BLOCK, needs.workspace)
                self._tape.copy(workspace, WORKSPACE)
            if self._tape.is_recording:
                self.pause(layer)
            self.steps.append(position)

    def _control(self, item: Item) -> None:
        tape = self._tape
        match item:
            case Requirement():
                tape.require(0, self._sized(item.large - item.small))
            case Measure():
                size = tape.effect("load", tape.at(self._places[item.buffer]), item.element)
                tape.copy(size, tape.number(self._dims[item.dim]))
                tape.require(0, size)
                tape.require(size, MAX_ELEMENTS)
            case Assign():
                sizes = item.sizes.items()
                self._assign({tape.number(self._dims[x]): self._sized(n) for x, n in sizes})
            case Draw():
                start = int.from_bytes(os.urandom(4)) if item.seed is None else item.seed
                address = tape.register((word := np.array([start], np.int64)).ctypes.data)
                self.counters.append(Counter(address.number, item.seed, word))
                count = tape.effect("count", address, 1)
                tape.copy(tape.effect("mod", count, _DRAWS), tape.number(self._dims[item.dim]))
            case Swap():
                pair = item.buffer, item.other
                places, blocks = [self._places[x] for x in pair], [self._blocks[x] for x in pair]
                for a, b in (places, map(tape.number, blocks)):
                    self._assign({a: tape.at(b), b: tape.at(a)})
            case Inside():
                self._inside[item.buffer] = item
                self._reserve(item.other, 0)

    def _choice(self, item: Choice) -> None:
        condition = self._sized(item.condition)
        head = self.pause(item)
        with self._tape.scope():
            self._record(item.routines[0])
        middle = self.pause()
        self._jump(head, condition, middle + 1)
        with self._tape.scope():
            self._record(item.routines[1])
        self._jump(middle, 0, len(self.steps))

    def _repeat(self, item: Repeat) -> None:
        with self._tape.scope():
            self._tape.effect("poll", 0, 0)
            condition = self._sized(item.condition)
            head = self.pause(item)
            self._record(item.routines[0])
        self._jump(self.pause(), 0, head)
        self._jump(head, condition, len(self.steps))

    def _jump(self, position: int, unless: Number, target: int) -> None:
        pause = self.steps[position]
        assert isinstance(pause, Pause)
        step = pause.step._replace(jump=(self._tape.number(unless), target))
        self.steps[position] = pause._replace(step=step)

    def _assign(self, values: Mapping[int, Number]) -> None:
        """By way of copies, since one register's new value may be another's old one."""
        copies = {register: self._tape.effect("add", x, 0) for register, x in values.items()}
        for register, x in copies.items():
            self._tape.copy(x, register)

    def _reserve(self, buffer: int, size: Number) -> Number:
        address = self._tape.effect("reserve", self._blocks[buffer], size)
        self._tape.copy(address, self._places[buffer])
        return address

    def _sized(self, extent: Extent) -> Number:
        return sized_shape((extent,), self._dims)[0]


def failure_of(item: Item | None, sizes: Sizes | None) -> ArgumentError:
    """Why the pause for this item failed, with the dimensions at these sizes if they are known."""
    match item:
        case Requirement(small, large, node, wish):
            names = sorted(var.name for var in as_index(large - small).vars)
            values = ", ".join(f"{x} = {sizes[x]}" for x in names) if sizes else "it is not so"
            wish = wish or f"{small} <= {large}"
            cause = f"its node {node!r} needs {wish}, but with this data {values}"
        case Measure():
            size = f"a size of {sizes[item.dim]:,}" if sizes else "a negative or vast size"
            cause = f"this data gives its node {item.node!r} {size}"
        case _:
            cause = "at the sizes that this data gives, it needs more memory than can be addressed"
    return ArgumentError(f"the model cannot run: {cause}")
