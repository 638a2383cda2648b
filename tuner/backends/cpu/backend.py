"""The back end for CPUs: LLVM IR, built and run in this process."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from registry.target import Target, host
from tuner.backends.cpu.module import CpuModule, CpuStopwatch, poisoned
from tuner.backends.cpu.parts import functions_of, module_of
from tuner.backends.cpu.pipeline import CpuPipeline
from tuner.backends.protocol import Backend
from tuner.runtime import jit
from tuner.runtime.constants import Constants
from tuner.runtime.device import Step, Stopwatch
from tuner.runtime.memory import Array, Operand, aligned_zeros
from tuner.runtime.program import Code, Program

if TYPE_CHECKING:
    from pathlib import Path

    from registry.analysis.roofline import Roofline
    from registry.schedule import Schedule
    from tuner.lower.ir import Within
    from tuner.serving.executor import Executor


class HostBuffer:
    def __init__(self, size: int) -> None:
        self._block = aligned_zeros((size,), "uint8")
        self.address = self._block.ctypes.data

    def write(self, array: Operand) -> None:
        np.ndarray(array.shape, array.dtype, self._block.data)[...] = array

    def read(self, array: Operand) -> None:
        cast("Array", array)[...] = np.ndarray(array.shape, array.dtype, self._block.data)


class CpuBackend(Backend):
    compiler = "4"
    comment = ";"
    is_native = packs_constants = True
    ready_sizes = 2048

    def __init__(self) -> None:
        self._is_worker = False

    def render(self, schedule: Schedule, constants: Iterable[str], within: Within) -> Program:
        from tuner.backends.cpu import codegen  # Code from the cache is spared this import.

        return codegen.generate(schedule, constants, within)

    def toolchain(self, target: Target) -> object:
        host.require_linux()
        packer = None if jit.can_run(target) else str(Target.host())
        return jit.machine_key(target), dataclasses.astuple(target.caches), packer

    def require_measurable(self, target: Target) -> None:
        jit.require_runnable(target)

    def build(self, program: Program, target: Target) -> Sequence[bytes]:
        if self._is_worker:  # Most candidates differ from an earlier one in a single nest.
            functions = functions_of(program.source)
            return [_object(module_of(functions, [x]), target) for x in functions.definitions]
        return [jit.compile_object(program.source, target)]

    def assembly(self, program: Program, target: Target) -> str:
        return jit.assembly(program.source, target)

    def load(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> CpuModule:
        load: Callable[..., jit.Library] = jit.load if self._is_worker else _library
        empty = poisoned if self._is_worker else aligned_zeros
        library = functools.partial(load, code.objects, target)
        packer = functools.partial(_packer, code.program.packer)
        return CpuModule(code, library, packer, jit.can_run(target), constants, held, empty)

    def allocate(self, size: int) -> HostBuffer:
        return HostBuffer(size)

    def pipeline(self, steps: Sequence[Step]) -> CpuPipeline:
        return CpuPipeline(steps)

    def needs(self, target: Target) -> list[str]:
        return jit.features_used(target)

    def lacks(self, target: Target, needs: Sequence[str]) -> list[str]:
        if target.machine != Target.host().machine:
            return [f"the {target.machine} architecture"]
        return [name for name in needs if not host.features().get(name)]

    def export(self, folder: Path, builds: Sequence[Sequence[Executor]]) -> None:
        from tuner.backends.cpu.c.export import export  # Most programs are spared this import.

        export(folder, builds)

    def roofline(self, target: Target) -> Roofline:
        from tuner.backends.cpu import peaks  # A loaded model is spared the analyses.

        return peaks.roofline(target)

    def with_cold_cache(
        self, stopwatch: Stopwatch, target: Target, footprint: int
    ) -> Callable[[int], float]:
        assert isinstance(stopwatch, CpuStopwatch)
        caches = target.caches
        is_warm = footprint <= caches.l2 * target.threads // 2
        return stopwatch.run if is_warm else stopwatch.in_turns(min(footprint, caches.l3 * 3 // 2))

    def become_worker(self) -> None:
        self._is_worker = True

    def address_of(self, array: Operand) -> int:
        return cast("Array", array).ctypes.data


@functools.lru_cache(maxsize=64)
def _library(objects: tuple[bytes, ...], target: Target) -> jit.Library:
    return jit.load(objects, target)


@functools.lru_cache(maxsize=64)
def _packer(source: str) -> jit.Library:
    return jit.load(jit.cached_object(source, here := Target.host()), here)


@functools.lru_cache(maxsize=512)
def _object(source: str, target: Target) -> bytes:
    return jit.compile_object(source, target)
