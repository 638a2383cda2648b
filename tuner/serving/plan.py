"""A blueprint as tapes, which work out all that depends on a call's shapes, for any device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, product
from registry.workload.validate import MAX_ELEMENTS
from tuner.runtime.device import ARENA, ARENA_BYTES, HOST, KEY, TURN, WORKSPACE, Step
from tuner.runtime.program import DEVICE_ALIGNMENT, Argument, Function, sized_shape
from tuner.runtime.tape import Number, Tape, apply, less, maximum, minimum, pick
from tuner.serving.blueprint import BEFORE, LENGTH, SEQUENCE, START, Blueprint, Call, Padding
from tuner.serving.course import Counter, Course, Needs, Pause
from tuner.serving.inputs import named_sizes

_PRIME, _MIX = 2**40 - 87, 1_000_003

# Which sizes Python must be shown, for the sake of dispatch: none, one of each doubling, or all.
Shown: TypeAlias = Literal["none", "doublings", "all"]
_Functions: TypeAlias = Sequence[Sequence[Function]]


class Port(NamedTuple):
    """An input or an output, with the registers of its shape, its bytes and its address.

    If it is late, the steps fill those in, and it lies in the heap.
    """

    argument: Argument
    shape: slice
    bytes: int
    address: int
    is_late: bool = False


class Plan:
    """`functions` has the variants of each kernel. `frame` has what the registers start with.

    From the inputs' shapes, the tape `sizing` checks the sizes, and gives the `dims`, the outputs'
    shapes, the choices of variants, the arena's size and a key. Calls with one key are alike in
    all that Python looks at. From the arena's address, `placing` gives each buffer's, in `places`.
    `steps` has each call's registers for its buffers, and its step without the variants.
    `course` has the positions of the calls in their order, with the pauses between them.

    If the register `room` is not 0, what grows does so in place, in arrays of that length.
    `advancing` then makes the shapes of those inputs what the outputs' have come to be.
    """

    def __init__(self, blueprint: Blueprint, functions: _Functions, shown: Shown) -> None:
        self._blueprint, self._tape = blueprint, Tape()
        buffers, tape = blueprint.buffers, self._tape
        *_, self.room = (tape.register().number for _ in range(HOST + 2))
        shapes = [[tape.register() for _ in x.shape] for x in (*buffers.inputs, *buffers.outputs)]
        given = named_sizes(buffers.inputs, shapes[: len(buffers.inputs)])
        self._dims = dims = defaultdict[str, Number](int, given)
        self._check_sizes(shapes)
        self.inputs = self._ports(buffers.inputs, shapes, 0)
        self.outputs = self._ports(buffers.outputs, shapes, len(buffers.inputs))
        self._size_ports([x for x in self.outputs.values() if not x.is_late])
        whole = {
            x.kernel
            for x in (*blueprint.calls, *(y.append for y in blueprint.growths))
            if not x.sizes and x.layer not in blueprint.late
        }
        chosen = {n: blueprint.selectors[n].nearest(dims) for n in sorted(whole)}
        choices = self._choices(chosen, functions)
        starts = self._arena(chosen, functions)
        tape.copy(_key(self._telling(shown, chosen)), KEY)
        self.sizing = tape.cut()

        self.places = self._places(starts)
        tape.copy(tape.at(ARENA) + starts[-1], WORKSPACE)
        self.placing = tape.cut()

        for x in blueprint.growths:
            length = tape.at(self.outputs[x.present].shape.start + x.axis)
            tape.copy(length, self.inputs[x.past].shape.start + x.axis)
        self.advancing = tape.cut()

        self.dims, once = {name: tape.number(size) for name, size in dims.items()}, tape.number(1)
        self.steps = [
            ([self.places[n] for n in call.places], Step((), choice, self.dims, once))
            for call, choice in zip(blueprint.calls, choices, strict=True)
        ]
        if blueprint.padding:
            self._trim(blueprint.padding, functions)
        self.course: list[int | Pause] = list(range(len(self.steps)))
        self.counters: list[Counter] = []
        if blueprint.routine:
            self._follow_routine(functions)
        self.frame = np.array(tape.frame, np.int64)

    @property
    def usual_key(self) -> int:
        """If no sizes are shown, that of each call in which no tensor is empty or vast."""
        extents, counts = self._blueprint.extents, self._blueprint.counts
        return cast("int", _key([1] * len(extents) + [0] * len(counts)))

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

    def _choices(self, chosen: Mapping[int, Number], functions: _Functions) -> list[int]:
        """A layer's variants that append follow those that join."""
        calls, in_place = self._blueprint.calls, minimum(self._tape.at(self.room), 1)
        choices = [chosen.get(call.kernel, 0) for call in calls]
        for x in self._blueprint.growths:
            appending = len(functions[calls[x.position].kernel]) + chosen[x.append.kernel]
            choices[x.position] = pick(in_place, [choices[x.position], appending])
        return list(map(self._tape.number, choices))

    def _arena(self, chosen: Mapping[int, Number], functions: _Functions) -> list[Number]:
        """Where each slot starts, and then the workspace."""
        starts: list[Number] = [0]
        for slot in self._blueprint.buffers.slots:
            starts.append(starts[-1] + _aligned(functools.reduce(maximum, self._sized(*slot), 0)))
        needs = [
            pick(n, [self._workspace(x, self._dims) for x in functions[k]])
            for k, n in chosen.items()
        ]
        if padding := self._blueprint.padding:  # The kept tokens are at most all.
            batch, length = self._sized(padding.batch, padding.length)
            for call in (x for x in self._blueprint.calls if x.sizes):
                dims = self._dims_of(call, length * batch if call.when == "all" else length)
                needs += [self._workspace(x, dims) for x in functions[call.kernel]]
        self._reserved = functools.reduce(maximum, dict.fromkeys(needs), 0)
        self._tape.copy(starts[-1] + self._reserved, ARENA_BYTES)
        return starts

    def _places(self, starts: Sequence[Number]) -> list[int]:
        """After the buffers comes, for each input that grows, the place where it ends."""
        tape, ports = self._tape, (*self.inputs.values(), *self.outputs.values())
        buffers = self._blueprint.buffers
        places = [tape.at(x.address) for x in ports]
        for n, (slot, offset) in enumerate(buffers.homes[len(ports) :], len(ports)):
            is_late = n in buffers.blocks
            places.append(tape.register() if is_late else tape.at(ARENA) + starts[slot] + offset)
        for growth in self._blueprint.growths:
            x, _, _, address, _ = self.inputs[growth.past]
            places.append(
                tape.at(address) + self._sized(_bytes(x.shape[growth.axis :], x.dtype))[0]
            )
        return list(map(tape.number, places))

    def _sized(self, *extents: Extent) -> tuple[Number, ...]:
        return sized_shape(extents, self._dims)

    def _ports(
        self, arguments: Sequence[Argument], shapes: Sequence[Sequence[Number]], place: int
    ) -> dict[str, Port]:
        """The first is the buffer at that `place`."""
        ports, tape = {}, self._tape
        for n, x in enumerate(arguments, place):
            first = tape.number(shapes[n][0]) if x.shape else 0
            is_late = n in self._blueprint.buffers.blocks
            size = tape.register() if is_late else self._sized(_bytes(x.shape, x.dtype))[0]
            registers = slice(first, first + len(x.shape)), tape.number(size)
            ports[x.name] = Port(x, *registers, tape.register().number, is_late)
        return ports

    def _size_ports(self, outputs: Sequence[Port]) -> None:
        for x, shape, size, _, is_late in outputs:
            for register, extent in enumerate(self._sized(*x.shape), shape.start):
                self._tape.copy(extent, register)
            if is_late:
                self._tape.copy(self._sized(_bytes(x.shape, x.dtype))[0], size)

    def _follow_routine(self, functions: _Functions) -> None:
        blueprint, tape = self._blueprint, self._tape

        def prepare(n: int) -> Needs:
            call, (places, step) = blueprint.calls[n], self.steps[n]
            (result,) = (variants := functions[call.kernel])[0].outputs
            need: Number | None = None
            if call.layer in blueprint.late:
                choice = blueprint.selectors[call.kernel].nearest(self._dims)
                self.steps[n] = places, step._replace(choice=tape.number(choice))
                need = pick(choice, [self._workspace(x, self._dims) for x in variants])
                # The calls after it keep this workspace, so it must do for those too.
                need = None if need == 0 else maximum(need, self._reserved)
            return Needs(_bytes(result.shape, result.dtype), need)

        course = Course(tape, blueprint, self._dims, self.places, prepare)
        self._size_ports([x for x in self.outputs.values() if x.is_late])
        course.pause()
        self.course, self.counters = course.steps, course.counters
        self.dims.update({name: tape.number(size) for name, size in self._dims.items()})

    def _trim(self, padding: Padding, functions: _Functions) -> None:
        """The steps after the table of spans follow from what it holds."""
        tape, calls = self._tape, self._blueprint.calls
        batch, length = self._sized(padding.batch, padding.length)

        def word(n: Number) -> Number:
            return tape.result("load", tape.at(self.places[padding.table]), n)

        def adapt(n: int, count: Number, moves: Mapping[str, Number]) -> None:
            call, (places, step) = calls[n], self.steps[n]
            dims = self._dims_of(call, count)
            choice = self._blueprint.selectors[call.kernel].nearest(dims)
            needs = [self._workspace(x, dims) for x in functions[call.kernel]]
            tape.require(pick(choice, needs), self._reserved)
            offsets = sized_shape(call.offsets, {**self._dims, **moves})
            places = [tape.number(tape.at(a) + b) for a, b in zip(places, offsets, strict=True)]
            own = {name: tape.number(size) for name, size in dims.items()}
            self.steps[n] = places, step._replace(choice=tape.number(choice), dims=own)

        def change(n: int, **fields: Any) -> None:
            self.steps[n] = self.steps[n][0], self.steps[n][1]._replace(**fields)

        is_padded = less(total := word(batch * 2), batch * length)
        repeats = {"always": 1, "whole": 1 - is_padded, "all": is_padded, "each": batch * is_padded}
        for n, call in enumerate(calls):
            change(n, repeats=tape.number(repeats[call.when]))
            if call.when == "all":
                adapt(n, total, {})
        change(padding.position, first=tape.cut())
        for n in (n for n, call in enumerate(calls) if call.when == "each"):
            before, start, after = (word(tape.at(TURN) * 2 + column) for column in range(3))
            adapt(
                n,
                after - before,
                {str(SEQUENCE): tape.at(TURN), str(START): start, str(BEFORE): before},
            )
            change(n, each=tape.cut(lasting=False))

    def _dims_of(self, call: Call, length: Number) -> dict[str, Number]:
        own = sized_shape(tuple(call.sizes.values()), {str(LENGTH): length})
        return {**self._dims, **dict(zip(call.sizes, own, strict=True))}

    def _workspace(self, function: Function, dims: Mapping[str, Number]) -> Number:
        scratch = (_bytes(x.shape, x.dtype) for x in function.scratch)
        own, *parts = sized_shape((function.workspace_bytes, *scratch), dims)
        return sum((_aligned(maximum(size, 1)) for size in parts), own)

    def _telling(self, shown: Shown, chosen: Mapping[int, Number]) -> Iterator[Number]:
        """What the key is made of."""
        blueprint = self._blueprint
        yield from (minimum(maximum(n, -1), 1) for n in self._sized(*blueprint.extents))
        yield from (maximum(n - MAX_ELEMENTS, 0) for n in self._sized(*blueprint.counts))
        if shown == "none":
            return
        yield from chosen.values()
        samples = [x for selector in blueprint.selectors for x in selector.samples]
        for name, size in self._dims.items():
            if name not in blueprint.rooms:
                yield size if shown == "all" else _doublings(size)
                own = {
                    x[name] for x in samples if name in x
                }  # Dispatch may have answers for these.
                yield sum(less(n, size) + less(size, n) for n in own)


def _key(parts: Iterable[Number]) -> Number:
    return functools.reduce(lambda a, b: apply("mod", a * _MIX + b, _PRIME), parts, 0)


def _doublings(size: Number) -> Number:
    """As `int.bit_length`."""
    return sum(less(2**n - 1, size) for n in range(32))


def _bytes(shape: Sequence[Extent], dtype: str) -> Extent:
    return product([*shape, ITEM_BYTES[dtype]])


def _aligned(size: Number) -> Number:
    return size + apply("mod", size * -1, DEVICE_ALIGNMENT)  # type: ignore[no-any-return]
