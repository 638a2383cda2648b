"""Checks the arrays of a call to a model, and reads its sizes from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import as_index
from registry.workload.scalar.printing import format_type
from tuner.runtime.arguments import as_output, readable, typed_array
from tuner.runtime.device import Device
from tuner.runtime.memory import DeviceArray, Operand
from tuner.runtime.program import Argument, Sizes
from tuner.serving.blueprint import Requirement, bound

_N = TypeVar("_N")

Shapes = tuple[tuple[int, ...], ...]  # Of a call's inputs.


def checked_inputs(
    inputs: Mapping[str, Argument], given: object, backend: Device, taker: str = "model"
) -> dict[str, Operand]:
    """The arrays, in the order of `inputs`, each of the right dtype and in plain layout."""
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"pass a dict of named inputs, not a {type(given).__name__}: {takes(taker, inputs)}"
        )
    if given.keys() != inputs.keys():
        mistakes = [f"input {name!r} is missing" for name in inputs if name not in given]
        mistakes += [f"there is no input {name!r}" for name in given if name not in inputs]
        raise ArgumentError(f"{'; '.join(mistakes)}: {takes(taker, inputs)}")
    arrays: dict[str, Operand] = {}
    for name, argument in inputs.items():
        value = given[name]
        if type(value) is not np.ndarray or value.dtype != argument.dtype:
            array = backend.device_array(value, f"input {name!r}")
            own = getattr(getattr(value, "dtype", None), "name", argument.dtype)
            if (dtype := array.dtype if array else own) != argument.dtype:
                raise ArgumentError(
                    f"input {name!r} must have dtype {argument.dtype}, not {dtype}: "
                    f"convert it with .astype({argument.dtype!r})"
                )
            arrays[name] = array or readable(typed_array(value, argument, "input"))
        else:
            arrays[name] = value if value.flags.c_contiguous else readable(value)
    return arrays


def checked_outputs(
    outputs: Sequence[Argument], out: object, inputs: Mapping[str, Operand], backend: Device
) -> dict[str, Operand]:
    """Views of the arrays in `out`, which has some of `outputs` by name. One may be the very
    array of an input, but none may overlap anything else."""
    by_name, views = {argument.name: argument for argument in outputs}, {}
    seen = {f"input {name!r}": array for name, array in inputs.items()}
    for name, value in among(by_name, out).items():
        given = backend.device_array(value, label := f"output {name!r}") or value
        view = as_output(given, by_name[name], {})
        replaced = [f"input {each!r}" for each in lying_at(view, inputs)]
        others = {other: array for other, array in seen.items() if other not in replaced}
        views[name] = seen[label] = as_output(view, by_name[name], others)
    return views


def lying_at(array: Operand, inputs: Mapping[str, Operand]) -> list[str]:
    """The inputs that have exactly its memory."""

    def place(x: Operand) -> object:
        if isinstance(x, DeviceArray):
            return x.address, x.nbytes
        return x.ctypes.data, x.nbytes, x.flags.c_contiguous

    own = place(array)
    return [name for name, x in inputs.items() if x.nbytes == array.nbytes > 0 and place(x) == own]


def among(names: Collection[str], out: object) -> Mapping[str, object]:
    """What a user passed as `out`, which may have only these names."""
    if not isinstance(out, Mapping):
        raise ArgumentError(f"out= takes a dict of named outputs, not a {type(out).__name__}")
    for name in (name for name in out if name not in names):
        raise ArgumentError(f"there is no output {name!r}: there are {', '.join(names)}")
    return out


def named_sizes(inputs: Sequence[Argument], shapes: Sequence[Sequence[_N]]) -> dict[str, _N]:
    """The size of each dimension that is a whole axis of an input, where it first is."""
    sizes: dict[str, _N] = {}
    for argument, shape in zip(inputs, shapes, strict=True):
        for size, given in zip(argument.shape, shape, strict=False):
            if var := as_index(size).var:
                sizes.setdefault(var.name, given)
    return sizes


def read_sizes(inputs: Sequence[Argument], shapes: Shapes) -> dict[str, int]:
    """The size of each dimension of these inputs, which must have these shapes."""
    sizes = named_sizes(inputs, shapes)
    for x, shape in zip(inputs, shapes, strict=True):
        if tuple(bound(size, sizes) for size in x.shape) != shape:
            others = {name for other in inputs if other is not x for name in _dims(other)}
            known = [f"{name} = {sizes[name]}" for name in others & _dims(x) if name in sizes]
            is_shared = known and len(shape) == len(x.shape)
            where = f" with {', '.join(sorted(known))} as in the other inputs" if is_shared else ""
            raise ArgumentError(
                f"input {x.name!r} must have shape {list(x.shape)}{where}, not {list(shape)}"
            )
    return sizes


def require_met(requirements: Sequence[Requirement], sizes: Sizes) -> None:
    for need in (need for need in requirements if not need.holds(sizes)):
        values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        raise ArgumentError(
            f"the model cannot run with {values}: "
            f"its node {need.node!r} needs {need.small} <= {need.large}"
        )


def _dims(argument: Argument) -> set[str]:
    return {var.name for size in argument.shape for var in as_index(size).vars}


def takes(taker: str, inputs: Mapping[str, Argument]) -> str:
    listed = (f"{name}: {format_type(x.dtype, x.shape)}" for name, x in inputs.items())
    return f"the {taker} takes ({', '.join(listed)})"
