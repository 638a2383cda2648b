"""The sizes of a workload's dimensions: read off shapes, checked, and compared."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence

from registry.errors import ArgumentError, WorkloadError
from registry.workload import Workload
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.validate import MAX_ELEMENTS
from tuner.runtime.arguments import signature
from tuner.runtime.program import Argument, Sizes, formula


def evaluate(extent: Extent, sizes: Sizes) -> int:
    return extent if isinstance(extent, int) else formula(extent)(sizes)


def solve(equations: Iterable[tuple[Extent, int]]) -> dict[str, int]:
    """The sizes that `extent == value` singles out. The caller checks that all equations hold."""
    known: dict[Var, int] = {}
    pending = [(as_index(extent), value) for extent, value in equations]
    pending.sort(key=lambda equation: equation[0].var is None)
    while pending := [(e.substitute(known), value) for e, value in pending if e.vars]:
        roots = (_root(extent, value) for extent, value in pending if len(extent.vars) == 1)
        if (found := next(filter(None, roots), None)) is None:
            break
        known[found[0]] = found[1]
    return {var.name: size for var, size in known.items()}


def _root(extent: Index, value: int) -> tuple[Var, int] | None:
    """The first size that reaches `value`, unless the next one gives the same extent."""
    (var,) = extent.vars
    if extent.var is var:
        return var, value

    def at(size: int) -> int:
        return extent.substitute({var: size}).const

    sign = -1 if at(MAX_ELEMENTS) < at(0) else 1
    size = bisect.bisect_left(range(MAX_ELEMENTS), sign * value, key=lambda n: sign * at(n))
    return None if at(size) == at(size + 1) == value else (var, size)


def infer(
    dims: Sequence[str], inputs: Sequence[Argument], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int]:
    """The sizes at which `inputs` have these shapes."""
    pairs = list(zip(inputs, shapes, strict=True))
    for argument, shape in pairs:
        fixed = (n == e for e, n in zip(argument.shape, shape, strict=True) if isinstance(e, int))
        if len(shape) != len(argument.shape) or not all(fixed):
            raise ArgumentError(f"input {argument.name!r} {_misfit(argument, shape)}")
    sizes = solve(pair for a, shape in pairs for pair in zip(a.shape, shape, strict=True))
    if unknown := [name for name in dims if name not in sizes]:
        example = ", ".join(f"{name}=..." for name in dims)
        raise ArgumentError(
            f"the shapes of the inputs ({signature(inputs)}) do not determine "
            f"{', '.join(unknown)}: call kernel.at({example})(*inputs)"
        )
    for argument, shape in pairs:
        for axis, (extent, actual) in enumerate(zip(argument.shape, shape, strict=True)):
            if evaluate(extent, sizes) != actual:
                reason = _conflict(extent, actual, sizes, pairs)
                raise ArgumentError(
                    f"input {argument.name!r} {_misfit(argument, shape)}: "
                    f"its axis {axis} is {actual}, but {reason}"
                )
    return sizes


def _misfit(argument: Argument, shape: tuple[int, ...]) -> str:
    return f"must have shape {argument.shape}, not {shape}"


def _conflict(
    extent: Index, value: int, sizes: Sizes, pairs: Sequence[tuple[Argument, tuple[int, ...]]]
) -> str:
    names = sorted(var.name for var in extent.vars)
    witnesses = dict.fromkeys(
        repr(argument.name)
        for argument, shape in pairs
        for other, actual in zip(argument.shape, shape, strict=True)
        if as_index(other).vars & extent.vars and evaluate(other, sizes) == actual
    )
    alone = solve([(extent, value)])
    if not witnesses or (alone and evaluate(extent, alone) != value):
        return f"{extent} is never that"
    return f"{label({name: sizes[name] for name in names})} in {' and '.join(witnesses)}"


def bind(workload: Workload, sizes: Sizes) -> Workload:
    """The workload at a size for each dimension, as a caller gave them."""
    if missing := [name for name in workload.dims if name not in sizes]:
        example = ", ".join(f"{name}=..." for name in workload.dims)
        raise ArgumentError(f"no size is given for {', '.join(missing)}: give {example}")
    try:
        return workload.bind(**sizes)
    except WorkloadError as error:
        raise ArgumentError(str(error)) from None


def require_defined(workload: Workload, sizes: Sizes) -> None:
    """Binding is the judge, but it is slow, and only an empty or a vast tensor can fail it."""
    for tensor in (*workload.inputs, *workload.stages):
        extents = [evaluate(extent, sizes) for extent in tensor.extents]
        if min(extents, default=1) < 1 or math.prod(extents) > MAX_ELEMENTS:
            bind(workload, sizes)
            return


def label(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
