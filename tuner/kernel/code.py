"""A schedule's program and machine code: from memory, from the disk cache, or compiled."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from registry.workload import serialize
from tuner.backends.cpu.codegen import generate
from tuner.runtime import cache, jit
from tuner.runtime.encoding import decoded, encoded
from tuner.runtime.program import Function, Program

if TYPE_CHECKING:
    from registry.schedule import Schedule
    from registry.target import Target
    from registry.workload import Workload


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
        header = json.dumps(encoded(program)).encode()
        return header + b"\n" + jit.compile_object(program.source, schedule.target)

    header, _, machine_code = cache.fetch(request.key, compiled).partition(b"\n")
    return Code(
        decoded(json.loads(header), Program, Function), jit.load(machine_code, schedule.target)
    )
