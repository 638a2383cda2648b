"""From a schedule and real constants to a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from registry.errors import ArgumentError
from tuner.cpu import jit
from tuner.cpu.memory import Array, aligned_copy, aligned_empty
from tuner.cpu.program import Argument, Program
from tuner.kernel.arguments import as_array
from tuner.kernel.code import code_of
from tuner.kernel.kernel import Kernel, as_callable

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
    arrays = _checked(schedule.workload, {} if constants is None else constants)
    program, library = code_of(schedule, arrays)
    call = as_callable(library, program.run, _bound(library, program, arrays))
    return Kernel(schedule, program, call, resolution)


def _checked(workload: Workload, constants: Mapping[str, object]) -> dict[str, Array]:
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
        shape = cast("tuple[int, ...]", tensor.shape)
        arrays[name] = as_array(value, Argument(name, shape, tensor.dtype), "constant")
    return arrays


def _bound(library: jit.Library, program: Program, constants: Mapping[str, Array]) -> list[Array]:
    """Pack the constants, and copy those that the kernel reads as they are."""
    packed = {}
    if prepare := program.prepare:
        packed = {out.name: aligned_empty(out.shape, out.dtype) for out in prepare.outputs}
        inputs = [constants[argument.name] for argument in prepare.inputs]
        as_callable(library, prepare, ())(*inputs, out=tuple(packed.values()))
    return [
        packed[name] if name in packed else aligned_copy(constants[name])
        for name in (argument.name for argument in program.run.bound)
    ]
