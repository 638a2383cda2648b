"""Checks the inputs of a call to a model, and reads its sizes from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from registry.errors import ArgumentError
from registry.workload import Tensor
from registry.workload.scalar.index import as_index
from registry.workload.scalar.printing import format_type
from tuner.graph.model import Model
from tuner.graph.sizes import bound
from tuner.runtime.arguments import plain, typed_array
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument


def checked_inputs(model: Model, given: object) -> list[Array]:
    """The arrays, in the model's order, each of the right dtype and in plain layout."""
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"pass a dict of named inputs, not a {type(given).__name__}: {_takes(model)}"
        )
    if given.keys() != model.inputs.keys():
        mistakes = [f"input {name!r} is missing" for name in model.inputs if name not in given]
        mistakes += [f"there is no input {name!r}" for name in given if name not in model.inputs]
        raise ArgumentError(f"{'; '.join(mistakes)}: {_takes(model)}")
    arrays = []
    for name, tensor in model.inputs.items():
        value = given[name]
        if type(value) is np.ndarray and value.dtype == tensor.dtype:
            arrays.append(plain(value))
            continue
        dtype = getattr(getattr(value, "dtype", None), "name", tensor.dtype)
        if dtype != tensor.dtype:
            raise ArgumentError(
                f"input {name!r} must have dtype {tensor.dtype}, not {dtype}: "
                f"convert it with .astype({tensor.dtype!r})"
            )
        arrays.append(plain(typed_array(value, Argument(name, tensor.shape, dtype), "input")))
    return arrays


def read_sizes(inputs: Mapping[str, Tensor], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size of each dimension of these inputs, which must have these shapes."""
    sizes: dict[str, int] = {}
    for tensor, shape in zip(inputs.values(), shapes, strict=True):
        for size, given in zip(tensor.shape, shape, strict=False):
            if var := as_index(size).var:
                sizes.setdefault(var.name, given)
    for (name, tensor), shape in zip(inputs.items(), shapes, strict=True):
        if tuple(bound(size, sizes) for size in tensor.shape) != shape:
            others = {var for other, x in inputs.items() if other != name for var in x.dims}
            known = [f"{v} = {sizes[v.name]}" for v in others & set(tensor.dims) if v.name in sizes]
            where = f" with {', '.join(sorted(known))} as in the other inputs" if known else ""
            raise ArgumentError(
                f"input {name!r} must have shape {list(tensor.shape)}{where}, not {list(shape)}"
            )
    return sizes


def sizes_of(model: Model, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Every dimension's size, those fixed at loading included."""
    sizes = read_sizes(model.inputs, shapes)
    sizes |= model.wiring.sizes
    for need in model.wiring.requirements:
        if not need.holds(sizes):
            values = ", ".join(f"{name} = {sizes[name]}" for name in model.dims)
            raise ArgumentError(
                f"the model cannot run with {values}: "
                f"its node {need.node!r} needs {need.small} <= {need.large}"
            )
    return sizes


def _takes(model: Model) -> str:
    listed = (f"{name}: {format_type(x.dtype, x.shape)}" for name, x in model.inputs.items())
    return f"the model takes ({', '.join(listed)})"
