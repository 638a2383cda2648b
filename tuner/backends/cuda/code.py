"""A schedule's program and cubin, as bytes for the disk cache or for another process."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import NamedTuple

from registry.schedule import Schedule
from registry.workload import serialize
from tuner.backends.cuda import nvrtc
from tuner.backends.cuda.codegen import generate
from tuner.backends.cuda.program import Launch, Program, Routine
from tuner.runtime import cache
from tuner.runtime.encoding import decoded, encoded


class Code(NamedTuple):
    program: Program
    cubin: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(encoded(self.program)).encode() + b"\n" + self.cubin

    @staticmethod
    def from_bytes(data: bytes) -> Code:
        header, _, cubin = data.partition(b"\n")
        return Code(decoded(json.loads(header), Program, Routine, Launch), cubin)


def compiled(schedule: Schedule, constants: Iterable[str]) -> Code:
    """`constants` names the inputs that are bound ahead of time."""
    program = generate(schedule, constants)
    return Code(program, nvrtc.compile_program(program, schedule.target).cubin)


def cached(schedule: Schedule, constants: Iterable[str]) -> Code:
    names, workload, target = sorted(constants), schedule.workload, schedule.target
    key = cache.key(
        "cubin",
        serialize.encode(workload.inputs, workload.stages, workload.outputs),
        str(target),
        dataclasses.astuple(target.limits),
        nvrtc.library(target.arch).nvrtcVersion()[1:],
        names,
        schedule.trace,
    )
    return Code.from_bytes(cache.fetch(key, lambda: compiled(schedule, names).to_bytes()))
