"""A schedule's program and machine code: from memory, from the disk cache, or compiled."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from registry.workload import index, serialize
from registry.workload.index import Atom, Index, Var
from tuner.cpu import cache, jit
from tuner.cpu.codegen import generate
from tuner.cpu.program import Argument, Function, Program

if TYPE_CHECKING:
    from registry.schedule import Schedule
    from registry.target import Target
    from registry.workload import Workload

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Program, Function, Argument, Atom)}


class Code(NamedTuple):
    program: Program
    library: jit.Library


@dataclass(frozen=True)
class _Request:
    key: str
    schedule: Schedule = field(compare=False)
    constants: list[str] = field(compare=False)


def code_of(schedule: Schedule, constants: Iterable[str]) -> Code:
    """The loaded code for `schedule`, with the inputs of these names bound ahead of time."""
    names = sorted(constants)
    key = cache.key("kernel", identity(schedule.workload, schedule.target), names, schedule.trace)
    return _loaded(_Request(key, schedule, names))


def identity(workload: Workload, target: Target) -> object:
    """All that a program takes from its workload and target, as JSON data."""
    # More than the workload's hash: callers find a program's arguments by their names.
    definition = serialize.encode(workload.inputs, workload.stages, workload.outputs)
    return definition, jit.machine_key(target), target.threads, dataclasses.astuple(target.caches)


# Keyed by the trace itself, so it can never hide a new record or another schedule.
@functools.lru_cache(maxsize=64)
def _loaded(request: _Request) -> Code:
    schedule = request.schedule

    def compiled() -> bytes:
        program = generate(schedule, request.constants)
        header = json.dumps(_encoded(program)).encode()
        return header + b"\n" + jit.compile_object(program.source, schedule.target)

    header, _, machine_code = cache.fetch(request.key, compiled).partition(b"\n")
    return Code(_decoded(json.loads(header)), jit.load(machine_code, schedule.target))


def _encoded(value: Any) -> Any:
    """A scalar as it is, and anything else as a list that starts with its kind."""
    match value:
        case Program() | Function() | Argument() | Atom():
            fields = (getattr(value, each.name) for each in dataclasses.fields(value) if each.init)
            return [type(value).__name__, *map(_encoded, fields)]
        case Index():
            return ["Index", _encoded(value.terms), value.const]
        case Var(kind="dim"):
            return ["dim", value.name]
        case Mapping():
            return ["dict", *map(_encoded, value.items())]
        case tuple():
            return ["tuple", *map(_encoded, value)]
        case str() | int() | None:
            return value
    raise TypeError(f"a program cannot hold {value!r}")


def _decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = map(_decoded, value)
    match kind:
        case "Index":
            return Index(*parts)
        case "dim":
            return index.dim(*parts)
        case "dict":
            return dict(parts)
        case "tuple":
            return tuple(parts)
    return _KINDS[kind](*parts)
