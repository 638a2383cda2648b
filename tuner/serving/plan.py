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

    def __init__(
        self, blueprint: Blueprint, functions: Sequence[Sequence[Function]], shown: Shown
    ) -> None:
        self._blueprint, self._tape = blueprint, Tape()
        buffers, tape = blueprint.buffers, self._tape
        arena, _, _, room = (tape.register() for _ in range(4))
        shapes = [[tape.register() for _ in x.shape] for x in buffers.inputs]
        self._dims = dims = defaultdict[str, Number](int, named_sizes(buffers.inputs, shapes))
        for x, shape in zip(buffers.inputs, shapes, strict=True):
            for expected, given in zip(self._sized(*x.shape), shape, strict=True):
                tape.require(expected, given)
                tape.require(given, expected)
        for need in blueprint.requirements:
            tape.require(0, *self._sized(need.large - need.small))
        in_place = minimum(room, 1)
        for name, extent in blueprint.rooms.items():
            (length,) = self._sized(extent)
            tape.require(length * in_place, room)
            dims[name] = maximum(length, room)

        chosen = [selector.nearest(dims) for selector in blueprint.selectors]
        choices = [chosen[call.kernel] for call in blueprint.calls]
        for x in blueprint.growths:  # The variants that append follow those that join.
            first = len(functions[blueprint.calls[x.position].kernel])
            choices[x.position] = pick(
                in_place, [choices[x.position], first + chosen[x.append.kernel]]
            )
        starts: list[Number] = [0]
        for slot in buffers.slots:
            starts.append(starts[-1] + _aligned(functools.reduce(maximum, self._sized(*slot), 0)))
        needs = (
            pick(n, [*map(self._workspace, x)]) for n, x in zip(chosen, functions, strict=True)
        )
        tape.copy(starts[-1] + functools.reduce(maximum, needs, 0), ARENA_BYTES)
        parts = self._telling(shown, chosen)
        tape.copy(functools.reduce(lambda a, b: apply("mod", a * _MIX + b, _PRIME), parts, 0), KEY)

        shapes += [[tape.register() for _ in x.shape] for x in buffers.outputs]
        ports = list(map(self._port, (*buffers.inputs, *buffers.outputs), shapes))
        self.inputs = {x.argument.name: x for x in ports[: len(buffers.inputs)]}
        self.outputs = {x.argument.name: x for x in ports[len(buffers.inputs) :]}
        for x in self.outputs.values():
            for register, size in enumerate(self._sized(*x.argument.shape), x.shape.start):
                tape.copy(size, register)
        self.sizing = tape.cut()

        inner = (arena + starts[slot] + offset for slot, offset in buffers.homes[len(ports) :])
        self.places = [*(x.address for x in ports), *map(tape.number, inner)]
        for x in blueprint.growths:
            past = self.inputs[x.past]
            (filled,) = self._sized(_bytes(past.argument.shape[x.axis :], past.argument.dtype))
            self.places.append(tape.number(tape.at(past.address) + filled))
        self.workspace = tape.number(arena + starts[-1])
        self.placing = tape.cut()

        for x in blueprint.growths:
            length = tape.at(self.outputs[x.present].shape.start + x.axis)
            tape.copy(length, self.inputs[x.past].shape.start + x.axis)
        self.advancing, self.room = tape.cut(), room.number
        self.choices = list(map(tape.number, choices))
        used = (name for variants in functions for x in variants for name in x.dims)
        self.dims = {name: tape.number(dims[name]) for name in dict.fromkeys((*dims, *used))}
        self.frame = np.array(tape.frame, np.int64)

    def _sized(self, *extents: Extent) -> tuple[Number, ...]:
        return sized_shape(extents, self._dims)

    def _port(self, x: Argument, shape: Sequence[Number]) -> Port:
        first = self._tape.number(shape[0]) if shape else 0
        size = self._tape.number(*self._sized(_bytes(x.shape, x.dtype)))
        return Port(x, slice(first, first + len(shape)), size, self._tape.register().number)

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
