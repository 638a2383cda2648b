"""A schedule's program and machine code: from memory, from the disk cache, or compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from registry.workload import serialize
from tuner.backends.choice import backend_for
from tuner.runtime import cache
from tuner.runtime.encoding import code_from_bytes, code_to_bytes, encoded
from tuner.runtime.program import Code

if TYPE_CHECKING:
    from registry.schedule import Schedule
    from registry.target import Target
    from registry.workload import Workload
    from tuner.lower.ir import Within


@dataclass(frozen=True)
class _Request:
    key: str
    schedule: Schedule = field(compare=False)
    constants: list[str] = field(compare=False)


def code_of(schedule: Schedule, constants: Iterable[str]) -> Code:
    """The code for `schedule`, with the inputs of these names bound ahead of time."""
    names = sorted(constants)
    return _cached(_Request(key_for(schedule, names, {}), schedule, names))


def key_for(schedule: Schedule, constants: Iterable[str], within: Within) -> str:
    """The name of the code in the disk cache."""
    known = identity(schedule.workload, schedule.target)
    return cache.key("kernel", known, sorted(constants), schedule.trace, encoded(within))


def compiled(schedule: Schedule, constants: Iterable[str], within: Within) -> Code:
    """As `code_of`, without the cache."""
    backend = backend_for(schedule.target)
    program = backend.render(schedule, constants, within)
    return Code(program, tuple(backend.build(program, schedule.target)))


def identity(workload: Workload, target: Target) -> object:
    """All that a program takes from its workload and target, as JSON data."""
    # More than the workload's hash: callers find a program's arguments by their names.
    definition = serialize.encode(workload.inputs, workload.stages, workload.outputs)
    backend = backend_for(target)
    return definition, str(target), backend.compiler, backend.toolchain(target)


# Keyed by the trace itself, so it can never hide a new record or another schedule.
@functools.lru_cache(maxsize=64)
def _cached(request: _Request) -> Code:
    def make() -> bytes:
        return code_to_bytes(compiled(request.schedule, request.constants, {}))

    return code_from_bytes(cache.fetch(request.key, make))
