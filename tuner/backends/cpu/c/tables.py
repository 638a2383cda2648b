"""A model's plans as C source: the tables that runtime/program.h describes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import cast

import numpy as np

from registry.errors import ArgumentError, ModelError
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import as_index
from tuner.backends.cpu.c.features import needed_bits
from tuner.backends.cpu.c.objects import Objects
from tuner.backends.cpu.c.weights import Section
from tuner.backends.cpu.pipeline import CpuPipeline
from tuner.runtime.device import KEY
from tuner.runtime.program import sized_shape
from tuner.serving.executor import Executor
from tuner.serving.inputs import named_sizes, takes
from tuner.serving.phases import BEAMS_INPUT, PAST, beams_input, present_of
from tuner.serving.plan import Port
from tuner.serving.state import Phase, State, first_shape, states_of

_TRIED_SIZES = (64, 1, 0)
_MOST_TRIED = 3**7


class Tables:
    """`add` one program after another, and then take the `source`."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._lines, self._programs = objects, list[str](), list[str]()
        self._most_outputs = 1

    def add(self, phases: Sequence[Executor], weights: Section) -> None:
        """The later phase comes first."""
        target = phases[0].target
        features = [_struct(_text(name), *bit) for name, bit in needed_bits(target).items()]
        states, described = list(_states(*phases)), [self._phase(x, weights) for x in phases]
        arrays = {"feature": features, "phase": described, "state": states}
        self._programs.append(
            _struct(
                _text(str(target)),
                *map(len, arrays.values()),
                *itertools.starmap(self._array, arrays.items()),
                *(f"{n}u" for n in (weights.start, *weights.finish())),
            )
        )

    def source(self, file_bytes: int) -> str:
        symbols = self._objects.symbols
        # The tape's function is declared in program.h, with its true type.
        declared = (f"void {name}(void);" for name in symbols if name != "run")
        functions = _struct(*(f"(void (*)(void)){name}" for name in symbols))
        return "\n".join(
            [
                '#include "program.h"',
                *declared,
                *self._lines,
                f"void (*const functions[])(void) = {functions};",
                f"const program programs[] = {_struct(*self._programs)};",
                f"const size_t program_count = {len(self._programs)};",
                f"const size_t most_outputs = {self._most_outputs};",
                f"const uint64_t file_bytes = {file_bytes};\n",
            ]
        )

    def _phase(self, executor: Executor, weights: Section) -> str:
        plan, blueprint = executor.plan, executor.blueprint
        table = cast("CpuPipeline", executor.pipeline).table
        words, kinds = list(table.words), dict.fromkeys(table.inner, "IN_TABLE")
        for at, thing in table.outer.items():
            if isinstance(thing, np.ndarray):
                kinds[at], words[at] = "IN_WEIGHTS", weights.offset_of(thing)
            elif isinstance(thing, str):
                kinds[at], words[at] = "OF_FUNCTION", self._objects.of_runtime(thing)
            else:
                kinds[at] = "OF_FUNCTION"
                words[at] = self._objects.of_kernel(thing.code.program, executor.target)
        self._most_outputs = max(self._most_outputs, len(plan.outputs))
        keys = _valid_keys(executor)
        failures = (executor.failure(n, None) for n in range(len(plan.course)))
        frame, counters = plan.frame.tolist(), []
        for register, seed, _ in plan.counters:
            frame[register] = 0  # It has an address in this process.
            counters.append(_struct(register, int(seed is not None), seed or 0))
        counted: list[Sized] = [plan.inputs, plan.outputs, frame, words, kinds, keys, counters]
        return _struct(
            _text(_takes(executor)),
            *map(len, counted),
            1 + len(blueprint.buffers.blocks),
            plan.room,
            self._array("port", map(_port, (*plan.inputs.values(), *plan.outputs.values()))),
            *(self._array("int64_t", each) for each in (frame, words, keys)),
            *(self._array("int32_t", x.ravel().tolist()) for x in (plan.sizing, plan.placing)),
            self._array("relocation", (_struct(kind, at) for at, kind in kinds.items())),
            self._array("counter", counters),
            self._array("char *const", (_text(str(error)) for error in failures)),
        )

    def _array(self, kind: str, items: Iterable[object]) -> str:
        if not (listed := list(items)):
            return "NULL"
        name = f"array_{len(self._lines)}"
        self._lines.append(f"static const {kind} {name}[] = {_struct(*listed)};")
        return name


def _port(port: Port) -> str:
    x, is_fixed = port.argument, port.argument.name == BEAMS_INPUT
    shape = beams_input(1).shape if is_fixed else [n if isinstance(n, int) else -1 for n in x.shape]
    declared = _struct(_text(x.name), _text(x.dtype), len(shape), _struct(*shape or [0]), 0, 0)
    registers = port.shape.start, port.bytes, port.address
    return _struct(declared, ITEM_BYTES[x.dtype], *registers, int(port.is_late), int(is_fixed))


def _takes(executor: Executor) -> str:
    """The needs come first, since a long message is cut short."""
    blueprint = executor.blueprint
    needs = "".join(dict.fromkeys(f"with {x.small} <= {x.large}, " for x in blueprint.requirements))
    return needs + takes("model", {x.name: x for x in blueprint.buffers.inputs})


def _valid_keys(executor: Executor) -> list[int]:
    """A key tells which tensors are empty. Python asks the layers about each new one, which C
    cannot, so the usual key is joined by those that small sizes give, if the layers allow them."""
    inputs = executor.blueprint.buffers.inputs
    dims = list(named_sizes(inputs, [x.shape for x in inputs]))
    keys = {executor.plan.usual_key}
    for sizes in itertools.islice(itertools.product(_TRIED_SIZES, repeat=len(dims)), _MOST_TRIED):
        named = dict(zip(dims, sizes, strict=True))
        shapes = {x.name: sized_shape(x.shape, named) for x in inputs}
        with contextlib.suppress(ArgumentError):
            keys.add(int(executor.sized(executor.plan.frame, shapes)[KEY]))
    return sorted(keys)


def _states(later: Executor, first: Executor | None = None) -> Iterator[str]:
    outputs = [*later.plan.outputs, *(first.plan.outputs if first else ())]
    if not any(name.startswith(PAST) and present_of(name) in outputs for name in later.plan.inputs):
        return
    phase = _described(later)
    states = states_of(phase, _described(first) if first else None, None)
    fed = {name for name, x in states.items() if x.present}
    given = [x for name, x in later.plan.inputs.items() if name not in fed]
    registers = [range(x.shape.start, x.shape.stop) for x in given]
    told = named_sizes([x.argument for x in given], registers)
    axes = {x.past: x.axis for x in later.blueprint.growths}

    def position(executor: Executor | None, x: State) -> int:
        names = list(executor.plan.outputs) if executor else []
        return names.index(x.present) if x.present in names else -1

    def start(size: object) -> int:
        if isinstance(size, int):
            return size
        if (var := as_index(cast("int", size)).var) is None:
            raise ModelError(f"a session in C cannot start its state with the size {size}")
        return ~told[var.name]

    for name, x in states.items():
        yield _struct(
            x.kind.upper().replace(" ", "_"),
            list(later.plan.inputs).index(name),
            *(position(each, x) for each in (later, first)),
            axes[name] if x.kind == "grows" else -1,
            -1 if x.rows is None else x.rows,
            _struct(*map(start, first_shape(x, phase, told)), *[0] * (not x.past.shape)),
        )


def _described(executor: Executor) -> Phase:
    sides = executor.plan.inputs, executor.plan.outputs
    inputs, outputs = ({name: x.argument for name, x in side.items()} for side in sides)
    return Phase(lambda *_: {}, inputs, outputs, executor)


def _struct(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _text(text: str) -> str:
    """A C string in which a model's names stay text: all but letters and digits are escaped."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(x) if bytes([x]).isalnum() else f"\\{x:03o}" for x in data) + '"'
