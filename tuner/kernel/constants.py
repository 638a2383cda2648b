"""Checks the constants that a caller gives for a workload."""

from __future__ import annotations

from collections.abc import Mapping

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.runtime.arguments import as_array
from tuner.runtime.constants import Constants
from tuner.runtime.program import Argument


def checked_constants(
    workload: Workload, target: Target, constants: Mapping[str, object] | None
) -> Constants:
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
        argument = Argument(name, tensor.shape, tensor.dtype)
        arrays[name] = as_array(backend_for(target).on_host(value, argument), argument, "constant")
    return Constants.of(arrays)
