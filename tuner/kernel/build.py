"""From a schedule and real constants to a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.errors import ArgumentError
from tuner.kernel.code import Code, code_of
from tuner.kernel.kernel import Kernel, as_callable
from tuner.runtime import jit
from tuner.runtime.arguments import as_array, typed_array
from tuner.runtime.memory import Array, aligned_copy, aligned_empty
from tuner.runtime.program import Argument

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.schedule import Schedule
    from registry.workload import Workload


def build(
    schedule: Schedule,
    constants: Mapping[str, object] | None = None,
    resolution: Resolution | None = None,
) -> Kernel:
    """Compile `schedule`. The kernel keeps no reference to `constants`; those left out of it stay
    arguments."""
    jit.require_runnable(schedule.target)
    arrays = checked_constants(schedule.workload, constants)
    code = code_of(schedule, arrays)
    call = as_callable(code.library, code.program.run, bound_arrays(code, arrays, {}))
    return Kernel(schedule, code.program, call, resolution)


class CpuVariant:
    """One schedule of a dynamic kernel. `held` has the constants that the variants keep."""

    most_sizes = 2048
    comment = ";"

    def __init__(self, code: Code, constants: dict[str, Array], held: dict[Any, Any]) -> None:
        self._code, self.bound = code, bound_arrays(code, constants, held)
        self.function, self.source = code.program.run, code.program.source

    @staticmethod
    def of(schedule: Schedule, constants: dict[str, Array], held: dict[Any, Any]) -> CpuVariant:
        return CpuVariant(code_of(schedule, constants), constants, held)

    def with_constants(self, constants: dict[str, Array], held: dict[Any, Any]) -> CpuVariant:
        return CpuVariant(self._code, constants, held)

    def shape_of(self, value: object, argument: Argument) -> tuple[int, ...]:
        return typed_array(value, argument, "input").shape

    def entry(self, sizes: Mapping[str, int]) -> Callable[..., Any]:
        vector = np.array([sizes[name] for name in self.function.dims], np.int64)
        return as_callable(self._code.library, self.function.at(sizes), [*self.bound, vector])

    def kernel(self, sizes: Mapping[str, int], resolution: Resolution) -> Kernel:
        program = dataclasses.replace(self._code.program, run=self.function.at(sizes))
        return Kernel(resolution.schedule, program, self.entry(sizes), resolution)


def checked_constants(
    workload: Workload, constants: Mapping[str, object] | None
) -> dict[str, Array]:
    constants = {} if constants is None else constants
    if not isinstance(constants, Mapping):
        raise ArgumentError(
            f"constants must map input names to arrays, not be a {type(constants).__name__}"
        )
    inputs = {tensor.name: tensor for tensor in workload.inputs}
    offered = ", ".join(repr(name) for name, tensor in inputs.items() if tensor.constant)
    arrays = {}
    for name, value in constants.items():
        if name not in inputs:
            raise ArgumentError(
                f"workload {workload.name!r} has no input {name!r}. "
                f"Its constants are: {offered or 'none'}."
            )
        tensor = inputs[name]
        if not tensor.constant:
            raise ArgumentError(
                f"input {name!r} is not a constant: pass it when you call the kernel, or declare "
                "it with constant=True (in a spec, with 'const.')"
            )
        if tensor.dims:
            raise ArgumentError(
                f"constant {name!r} has the dynamic shape {tensor.shape}, so one array cannot "
                "serve every size: pass it when you call the kernel, or bind the dimension"
            )
        arrays[name] = as_array(value, Argument(name, tensor.shape, tensor.dtype), "constant")
    return arrays


def bound_arrays(
    code: Code, constants: Mapping[str, Array], held: dict[tuple[str, str], Array]
) -> list[Array]:
    """Pack the constants, and copy those that the kernel reads as they are.

    `held` has what other variants of the kernel already keep, and gains what this one adds.
    """
    program, prepare = code.program, code.program.prepare
    keys = {argument.name: ("given", argument.name) for argument in program.run.bound}
    if prepare:
        keys |= {a.name: ("packed", program.layouts.get(a.name, a.name)) for a in prepare.outputs}
        if any(keys[argument.name] not in held for argument in prepare.outputs):
            packed = tuple(aligned_empty(out.shape, out.dtype) for out in prepare.outputs)
            inputs = [constants[argument.name] for argument in prepare.inputs]
            as_callable(code.library, prepare, ())(*inputs, out=packed)
            for argument, array in zip(prepare.outputs, packed, strict=True):
                held.setdefault(keys[argument.name], array)
    for name, key in keys.items():
        if key not in held:
            held[key] = aligned_copy(constants[name])
    return [held[keys[argument.name]] for argument in program.run.bound]
