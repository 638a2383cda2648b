"""What a compiling worker does: a trace in, machine code out."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any

from registry.errors import ScheduleError
from registry.rules import for_every_size
from registry.schedule import replay
from registry.target import Target
from registry.workload import Workload
from tuner.kernel.code import compiled
from tuner.measure.workers.channel import Message
from tuner.runtime.encoding import code_to_bytes, decoded

_parse = functools.lru_cache(maxsize=8)(Workload.from_json)


class Compiler:
    def __init__(self, target: Target) -> None:
        self._target = target

    def compile(self, *, workload: str, point: str, trace: str) -> Message:
        """The code for every size if the steps allow that, and else for those of `point`."""
        general = _parse(workload)
        schedule = replay(general.bind(**json.loads(point)), self._target, json.loads(trace))
        with contextlib.suppress(ScheduleError):
            schedule = for_every_size(general, schedule) if general.dims else schedule
        constants = [tensor.name for tensor in schedule.workload.inputs if tensor.constant]
        return Message({}, [code_to_bytes(compiled(schedule, constants, {}))])

    def build(self, *, workload: str, trace: str, constants: list[str], within: Any) -> Message:
        schedule = replay(_parse(workload), self._target, json.loads(trace))
        return Message({}, [code_to_bytes(compiled(schedule, constants, decoded(within)))])
