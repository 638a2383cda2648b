"""Checks of the arguments that several operators share."""

from __future__ import annotations

import numbers

from registry.errors import WorkloadError
from registry.workload.scalar.index import Extent
from registry.workload.scalar.printing import format_type
from registry.workload.tensor import Tensor


def shown(tensor: Tensor) -> str:
    return format_type(tensor.dtype, tensor.shape)


def check_tensors(op: str, **tensors: object) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise WorkloadError(f"{op}: {name} must be a tensor, not {type(value).__name__}")


def check_rank(op: str, name: str, tensor: Tensor, axes: str) -> None:
    """`axes` has a letter for each axis, such as NCHW."""
    if len(tensor.shape) != len(axes):
        raise WorkloadError(
            f"{op}: {name} must have {len(axes)} axes ({axes}), but it is {shown(tensor)}"
        )


def check_inner(op: str, a: Tensor, b: Tensor, a_size: Extent, b_size: Extent, hint: str) -> None:
    if a_size != b_size:
        raise WorkloadError(
            f"{op}: the inner sizes of {shown(a)} and {shown(b)} differ, "
            f"{a_size} and {b_size}; {hint}"
        )


def whole(op: str, name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise WorkloadError(f"{op}: {name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def per_axis(op: str, name: str, value: object, count: int) -> list[object]:
    """One value for each of `count` axes, from either that many or one."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise WorkloadError(f"{op}: {name} takes one value or {count}, not {len(values)}")
    return values * (count // len(values))


def wholes(op: str, name: str, value: object, count: int, least: int) -> list[int]:
    return [whole(op, name, item, least) for item in per_axis(op, name, value, count)]


def axis_positions(op: str, x: Tensor, axes: object) -> list[int]:
    """The positions meant by an axis, by several, or by None for all."""
    rank = len(x.shape)
    if axes is None:
        return list(range(rank))
    positions = []
    for axis in axes if isinstance(axes, list | tuple) else [axes]:
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise WorkloadError(f"{op}: an axis must be a whole number, not {axis!r}")
        if not -rank <= int(axis) < rank:
            raise WorkloadError(f"{op}: {shown(x)} has no axis {axis}")
        positions.append(int(axis) % rank)
    if len(set(positions)) < len(positions):
        raise WorkloadError(f"{op}: an axis is repeated in {axes}")
    return positions
