"""A blueprint as tapes, which work out all that depends on a call's shapes, for any device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, product
from registry.workload.validate import MAX_ELEMENTS
from tuner.runtime.program import DEVICE_ALIGNMENT, Argument, Function, sized_shape
from tuner.runtime.tape import Number, Tape, apply, less, maximum, minimum, pick
from tuner.serving.blueprint import Blueprint
from tuner.serving.inputs import named_sizes

ARENA, ARENA_BYTES, KEY = range(3)  # Registers that model_entry.ll knows too
_PRIME, _MIX = 2**40 - 87, 1_000_003

# Which sizes Python must be shown, for the sake of dispatch: none, one of each doubling, or all.
Shown: TypeAlias = Literal["none", "doublings", "all"]
_Functions: TypeAlias = Sequence[Sequence[Function]]


class Port(NamedTuple):
    """An input or an output, with the registers of its shape, its bytes and its address."""

    argument: Argument
    shape: slice
    bytes: int
    address: int


class Plan:
    """`functions` has the variants of each kernel. `frame` has what the registers start with.

    From the inputs' shapes, the tape `sizing` checks the sizes, and gives the `dims`, the outputs'
    shapes, the `choices` of variants, the arena's size and a key. Calls with one key are alike in
    all that Python looks at. From the arena's address, `placing` gives each buffer's, in `places`.

    If the register `room` is not 0, what grows does so in place, in arrays of that length.
    `advancing` then makes the shapes of those inputs what the outputs' have come to be.
    """

    def __init__(self, blueprint: Blueprint, functions: _Functions, shown: Shown) -> None:
        self._blueprint, self._tape = blueprint, Tape()
        buffers, tape = blueprint.buffers, self._tape
        *_, self.room = (tape.register().number for _ in range(4))
        shapes = [[tape.register() for _ in x.shape] for x in (*buffers.inputs, *buffers.outputs)]
        given = named_sizes(buffers.inputs, shapes[: len(buffers.inputs)])
        self._dims = dims = defaultdict[str, Number](int, given)
        self._check_sizes(shapes)
        self.inputs = self._ports(buffers.inputs, shapes)
        self.outputs = self._ports(buffers.outputs, shapes[len(buffers.inputs) :])
        for port in self.outputs.values():
            for register, size in enumerate(self._sized(*port.argument.shape), port.shape.start):
                tape.copy(size, register)
        chosen = [selector.nearest(dims) for selector in blueprint.selectors]
        self.choices = self._choices(chosen, functions)
        starts = self._arena(chosen, functions)
        parts = self._telling(shown, chosen)
        tape.copy(functools.reduce(lambda a, b: apply("mod", a * _MIX + b, _PRIME), parts, 0), KEY)
        self.sizing = tape.cut()

        self.places, self.workspace = self._places(starts), tape.number(tape.at(ARENA) + starts[-1])
        self.placing = tape.cut()

        for x in blueprint.growths:
            length = tape.at(self.outputs[x.present].shape.start + x.axis)
            tape.copy(length, self.inputs[x.past].shape.start + x.axis)
        self.advancing = tape.cut()
        used = (name for variants in functions for x in variants for name in x.dims)
        self.dims = {name: tape.number(dims[name]) for name in dict.fromkeys((*dims, *used))}
        self.frame = np.array(tape.frame, np.int64)

    def _check_sizes(self, shapes: Sequence[Sequence[Number]]) -> None:
        """It adds the rooms to the dimensions."""
        blueprint, tape, room = self._blueprint, self._tape, self._tape.at(self.room)
        for x, shape in zip(blueprint.buffers.inputs, shapes, strict=False):
            for expected, given in zip(self._sized(*x.shape), shape, strict=True):
                tape.require(expected, given)
                tape.require(given, expected)
        for need in blueprint.requirements:
            tape.require(0, *self._sized(need.large - need.small))
        for name, extent in blueprint.rooms.items():
            (length,) = self._sized(extent)
            tape.require(length * minimum(room, 1), room)
            self._dims[name] = maximum(length, room)

    def _choices(self, chosen: Sequence[Number], functions: _Functions) -> list[int]:
        """A layer's variants that append follow those that join."""
        calls, in_place = self._blueprint.calls, minimum(self._tape.at(self.room), 1)
        choices = [chosen[call.kernel] for call in calls]
        for x in self._blueprint.growths:
            appending = len(functions[calls[x.position].kernel]) + chosen[x.append.kernel]
            choices[x.position] = pick(in_place, [choices[x.position], appending])
        return list(map(self._tape.number, choices))

    def _arena(self, chosen: Sequence[Number], functions: _Functions) -> list[Number]:
        """Where each slot starts, and then the workspace."""
        starts: list[Number] = [0]
        for slot in self._blueprint.buffers.slots:
            starts.append(starts[-1] + _aligned(functools.reduce(maximum, self._sized(*slot), 0)))
        needs = map(pick, chosen, ([*map(self._workspace, each)] for each in functions))
        self._tape.copy(starts[-1] + functools.reduce(maximum, needs, 0), ARENA_BYTES)
        return starts

    def _places(self, starts: Sequence[Number]) -> list[int]:
        """After the buffers comes, for each input that grows, the place where it ends."""
        tape, ports = self._tape, (*self.inputs.values(), *self.outputs.values())
        homes = self._blueprint.buffers.homes[len(ports) :]
        places = [tape.at(x.address) for x in ports]
        places += [tape.at(ARENA) + starts[slot] + offset for slot, offset in homes]
        for growth in self._blueprint.growths:
            x, _, _, address = self.inputs[growth.past]
            places.append(
                tape.at(address) + self._sized(_bytes(x.shape[growth.axis :], x.dtype))[0]
            )
        return list(map(tape.number, places))

    def _sized(self, *extents: Extent) -> tuple[Number, ...]:
        return sized_shape(extents, self._dims)

    def _ports(
        self, arguments: Sequence[Argument], shapes: Sequence[Sequence[Number]]
    ) -> dict[str, Port]:
        ports, tape = {}, self._tape
        for x, shape in zip(arguments, shapes, strict=False):
            first = tape.number(shape[0]) if shape else 0
            size = tape.number(*self._sized(_bytes(x.shape, x.dtype)))
            ports[x.name] = Port(x, slice(first, first + len(shape)), size, tape.register().number)
        return ports

    def _workspace(self, function: Function) -> Number:
        (own,) = self._sized(function.workspace_bytes)
        scratch = self._sized(*(_bytes(x.shape, x.dtype) for x in function.scratch))
        return sum((_aligned(maximum(size, 1)) for size in scratch), own)

    def _telling(self, shown: Shown, chosen: Sequence[Number]) -> Iterator[Number]:
        """What the key is made of."""
        blueprint = self._blueprint
        yield from (minimum(maximum(n, -1), 1) for n in self._sized(*blueprint.extents))
        yield from (maximum(n - MAX_ELEMENTS, 0) for n in self._sized(*blueprint.counts))
        if shown == "none":
            return
        yield from chosen
        samples = [x for selector in blueprint.selectors for x in selector.samples]
        for name, size in self._dims.items():
            if name not in blueprint.rooms:
                yield size if shown == "all" else _doublings(size)
                own = {
                    x[name] for x in samples if name in x
                }  # Dispatch may have answers for these.
                yield sum(less(n, size) + less(size, n) for n in own)


def _doublings(size: Number) -> Number:
    """As `int.bit_length`."""
    return sum(less(2**n - 1, size) for n in range(32))


def _bytes(shape: Sequence[Extent], dtype: str) -> Extent:
    return product([*shape, ITEM_BYTES[dtype]])


def _aligned(size: Number) -> Number:
    return size + apply("mod", size * -1, DEVICE_ALIGNMENT)  # type: ignore[no-any-return]
