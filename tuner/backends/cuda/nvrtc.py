"""Compiles CUDA C with NVRTC, which needs neither a driver nor a GPU."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

from registry.errors import ScheduleError, TargetError
from registry.target import Target, host
from registry.target.gpu import WARP, capability
from tuner.runtime.program import Program

INSTALL = "pip install 'tunebook[cuda]'"


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # With what ptxas reports of each kernel


def compile_program(program: Program, target: Target) -> Binary:
    """Raises ScheduleError if a launch would need more registers than a block can have."""
    binary = compile_source(program.source, target.arch)
    found = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", binary.log, re.DOTALL)
    registers = {symbol: int(count) for symbol, count in found}
    for routine in filter(None, (program.run, program.prepare)):
        for launch in routine.launches:
            threads = -(-math.prod(launch.block) // WARP) * WARP
            needed = registers[launch.symbol] * threads
            if needed > target.limits.registers:
                raise ScheduleError(
                    f"kernel {launch.symbol} needs {needed:,} registers a block, and the limit is "
                    f"{target.limits.registers:,}.\nUse fewer threads, or a smaller tile."
                )
    return binary


@functools.lru_cache(maxsize=64)
def compile_source(source: str, arch: str) -> Binary:
    nvrtc = library(arch)
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        if "wgmma." in source:  # Only one architecture has it, under a name of its own.
            arch = arch.removesuffix("a") + "a"
        options = [f"--gpu-architecture={arch}".encode(), b"--ptxas-options=-v"]
        options.append(b"--fmad=false")  # The source says where a product may go unrounded.
        if tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 9):
            options.append(b"--no-cache")  # Its cache would initialise the driver.
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)

        def fetch(what: str) -> bytes:
            data = bytes(bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))))
            _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
            return data

        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC refused a generated kernel ({status.name}):\n{log}")
        return Binary(fetch("CUBIN"), fetch("PTX").decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def library(arch: str) -> Any:
    """NVRTC, or a TargetError if it is missing or cannot compile for this architecture."""
    host.require_linux()
    try:
        from cuda.bindings import nvrtc

        supported = _checked(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, OSError, RuntimeError) as error:
        raise TargetError(f"compiling for a GPU needs NVRTC ({error}): {INSTALL}") from None
    if capability(arch) not in supported:
        known = ", ".join(f"sm_{number}" for number in supported)
        raise TargetError(f"this NVRTC cannot compile for {arch}: use one of {known}")
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]
