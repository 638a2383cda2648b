"""What a compiling worker does: a trace in, object code out."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator

from registry.schedule import replay
from registry.workload import Workload
from tuner.backends.cpu.codegen import generate
from tuner.measure.workers.channel import Message
from tuner.runtime import jit

_parse = functools.lru_cache(maxsize=8)(Workload.from_json)
# Most candidates differ from an earlier one in a single nest.
_object = functools.lru_cache(maxsize=512)(jit.compile_object)


class Compiler:
    def compile(self, *, workload: str, target: str, trace: str) -> Message:
        schedule = replay(_parse(workload), target, json.loads(trace))
        constants = [tensor.name for tensor in schedule.workload.inputs if tensor.constant]
        if schedule.target.kind == "cuda":
            from tuner.backends.cuda.code import compiled

            return Message({}, [compiled(schedule, constants).to_bytes()])
        program = generate(schedule, constants)
        functions = {
            "run": dataclasses.asdict(program.run),
            "prepare": program.prepare and dataclasses.asdict(program.prepare),
        }
        return Message(
            functions, [_object(part, schedule.target) for part in _parts(program.source)]
        )


def _parts(source: str) -> Iterator[str]:
    """A module for each function, which declares what the function names. Nothing is inlined, so
    the machine code is that of the whole."""
    definitions = re.findall(r"(?ms)^define .*?^}\n", source)
    heads = [f"declare {text[7 : text.index(' {')]}".replace("hidden ", "") for text in definitions]
    heads += re.findall(r"(?m)^(?:declare |@).*", source)
    declarations = {re.findall(r"@[\w.]+", head)[0]: head for head in heads}
    for text in definitions:
        _, *named = dict.fromkeys(re.findall(r"@[\w.]+", text))
        yield "\n".join([text, *(declarations[name] for name in named if name in declarations)])
