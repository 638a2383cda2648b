"""What a compiling worker does: a trace in, machine code out."""

from __future__ import annotations

import functools
import json

from registry.schedule import replay
from registry.target import Target
from registry.workload import Workload
from tuner.kernel.code import compiled
from tuner.measure.workers.channel import Message
from tuner.runtime.encoding import code_to_bytes

_parse = functools.lru_cache(maxsize=8)(Workload.from_json)


class Compiler:
    def __init__(self, target: Target) -> None:
        self._target = target

    def compile(self, *, workload: str, trace: str) -> Message:
        schedule = replay(_parse(workload), self._target, json.loads(trace))
        constants = [tensor.name for tensor in schedule.workload.inputs if tensor.constant]
        return Message({}, [code_to_bytes(compiled(schedule, constants))])
