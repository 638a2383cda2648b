"""What a compiling worker does: a trace in, object code out."""

from __future__ import annotations

import dataclasses
import functools
import json

from registry.schedule import replay
from registry.workload import Workload
from tuner.cpu import jit
from tuner.cpu.codegen import generate
from tuner.measure.channel import Message

_parse = functools.lru_cache(maxsize=8)(Workload.from_json)


class Compiler:
    def compile(self, *, workload: str, target: str, trace: str) -> Message:
        schedule = replay(_parse(workload), target, json.loads(trace))
        constants = [tensor.name for tensor in schedule.workload.inputs if tensor.constant]
        if schedule.target.kind == "cuda":
            from tuner.cuda.code import compiled

            return Message({}, [compiled(schedule, constants).to_bytes()])
        program = generate(schedule, constants)
        functions = {
            "run": dataclasses.asdict(program.run),
            "prepare": program.prepare and dataclasses.asdict(program.prepare),
        }
        return Message(functions, [jit.compile_object(program.source, schedule.target)])
