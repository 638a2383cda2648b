"""A measuring worker whose code generator has faults on demand.

Set `Measurer.worker_module` to this module's name. A schedule from `marked` gets the fault that it
names. Besides, with TEST_FAULT=wrong:3 in the environment, about one in three traces is wrong.
"""

import dataclasses
import json
import os
import signal
import sys
import time
import zlib

from registry.schedule import Schedule
from tuner.measure.workers import main as worker

# What each does after the real kernel has run; %out is the first output and %in the first input.
AFTERWARDS = {
    "off": "%x = load float, ptr %out\n%y = fadd float %x, 0.03125\nstore float %y, ptr %out",
    "crash": "store volatile i32 1, ptr null",
    "hang": "br label %again\nagain:\ncall i32 @usleep(i32 1000)\nbr label %again\nnever:",
    "slow": "call i32 @usleep(i32 20000)",
    "killed": f"call i32 @raise(i32 {signal.SIGKILL.value})",
    "terminated": f"call i32 @raise(i32 {signal.SIGTERM.value})",
    "scribble": "store float 9.0, ptr %in",
    "underrun": "%at = getelementptr float, ptr %out, i64 -1\nstore float 0.0, ptr %at",
    "stale": "%x = load float, ptr %out\n%w = load float, ptr %unwritten\n"
    "%z = fmul float %w, 0.0\n%y = fadd float %x, %z\nstore float %y, ptr %out",
    "late crash": "%at = select i1 %first, ptr @calls, ptr null\nstore volatile i32 1, ptr %at",
    "late wrong": "%at = select i1 %first, ptr @calls, ptr %out\nstore i32 2139095040, ptr %at",
    "blurred": "%x = load i32, ptr %out\n%y = or i32 %x, 255\nstore i32 %y, ptr %out",
    "greedy": "",
    "invalid": "this is not IR",
}
FAULTS = [*AFTERWARDS, "wrong", "compiler crash", "compiler hang", "crash once"]
FIRST_MARK = 7001


def marked(workload, fault, target="cpu"):
    """A legal schedule, whose odd split factor tells the worker what to break."""
    schedule = Schedule(workload, target)
    stage = schedule.anchor
    stage.split(stage.loops[0], FIRST_MARK + FAULTS.index(fault))
    return schedule


def fault_of(schedule):
    trace = json.dumps(schedule.trace)
    for number, fault in enumerate(FAULTS):
        if f"[{FIRST_MARK + number}]" in trace:
            return fault
    fault, _, period = os.environ.get("TEST_FAULT", "").partition(":")
    return fault if zlib.crc32(trace.encode()) % int(period or 1) == 0 else ""


def broken(program, fault):
    if fault == "compiler crash":
        print("LLVM ERROR: cannot select", file=sys.stderr, flush=True)
        os.abort()
    if fault == "crash once" and not os.path.exists(mark := os.environ["TEST_CRASHED"]):
        os.mkdir(mark)
        os.abort()
    if fault == "compiler hang":
        time.sleep(3600)
    run = program.run
    real = f"call i32 @{run.symbol}(ptr %args, ptr %workspace, ptr %parallel_for)"
    source = f"""
    @calls = internal global i32 0
    declare i32 @usleep(i32)
    declare i32 @raise(i32)
    define i32 @faulty(ptr %args, ptr %workspace, ptr %parallel_for) {{
      {"" if fault == "wrong" else real}
      %in = load ptr, ptr %args
      %out.at = getelementptr ptr, ptr %args, i64 {len(run.inputs)}
      %out = load ptr, ptr %out.at
      %unwritten = getelementptr i8, ptr %workspace, i64 {run.workspace_bytes}
      %count = atomicrmw add ptr @calls, i32 1 monotonic
      %first = icmp eq i32 %count, 0
      {AFTERWARDS.get(fault, "")}
      ret i32 0
    }}"""
    source = source.replace("\n    ", "\n") + "\n"
    size = 1 << 50 if fault == "greedy" else run.workspace_bytes + 64
    run = dataclasses.replace(run, symbol="faulty", workspace_bytes=size)
    return dataclasses.replace(program, source=program.source + source, run=run)


def install():
    from tuner.backends.cpu import codegen

    generate = codegen.generate

    def faulty(schedule, constants, within):
        program, fault = generate(schedule, constants, within), fault_of(schedule)
        return broken(program, fault) if fault else program

    codegen.generate = faulty


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        install()
    worker.main()
