"""Turn whatever a caller hands to `tune` into tasks of fixed size."""

from __future__ import annotations

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

from registry.dispatch.context import Context
from registry.errors import ArgumentError, TuningError, WorkloadError
from registry.schedule import Task
from registry.target import Target, host
from registry.workload.files import ListedWorkload, read_workloads
from registry.workload.sampled import SampledWorkload
from registry.workload.scalar.dtypes import ITEM_BYTES

MAX_TASKS = 100_000

Dims = Mapping[str, int | Iterable[int]]


class HasTasks(Protocol):
    """Such as a model."""

    @property
    def tasks(self) -> Iterable[Task]: ...


def gather(given: object, target: Target | str, dims: Dims | None = None) -> list[Task]:
    """The tasks of one or many workloads, tasks, specs, paths, models, resolutions or contexts."""
    many = isinstance(given, Iterable) and not isinstance(given, str)
    items = cast("Iterable[object]", given) if many else [given]
    return [Task.of(part, target) for item in items for part in _parts(item, dims)]


def _parts(item: object, dims: Dims | None) -> Iterable[Any]:
    if isinstance(item, os.PathLike):
        return read_workloads(item)
    if isinstance(item, Context):
        untuned = (task for task in item.untuned if isinstance(task, Task))
        return [each for task in untuned for each in _as_called(task, item, dims)]
    return getattr(item, "tasks", [getattr(item, "task", item)])


def _as_called(task: Task, block: Context, dims: Dims | None) -> list[Task]:
    """Unless sizes are given, a dynamic task stands for those at which it has done work."""
    if dims or not (called := block.sizes_called(task)):
        return [task]
    return [_bound(task, dict(sizes)) for sizes in called if all(sizes.values())]


def sweep(tasks: Sequence[Task], dims: Dims | None) -> list[Task]:
    """Each task at every combination of the sizes given for its dimensions."""
    sizes = checked_dims(dims)
    known = {name for task in tasks for name in task.workload.dims}
    for name in sizes:
        if name not in known:
            raise ArgumentError(
                f"sizes are given for {name!r}, but no workload has that dimension. "
                f"Theirs are: {', '.join(sorted(known)) or 'none'}."
            )
    grids = [{name: sizes[name] for name in task.workload.dims if name in sizes} for task in tasks]
    total = sum(math.prod(map(len, grid.values())) for grid in grids)
    if total > MAX_TASKS:
        raise ArgumentError(f"that makes {total:,} tasks, and the limit is {MAX_TASKS:,}: split it")
    bound: list[Task] = []
    mistakes: list[str] = []
    for task, grid in zip(tasks, grids, strict=True):
        missing = [name for name in task.workload.dims if name not in grid]
        place = f"{task.workload.place}: " if isinstance(task.workload, ListedWorkload) else ""
        if missing:
            mistakes.append(
                f"{place}{task.name!r} needs sizes for {', '.join(missing)}: give them as "
                f"--dim {missing[0]}=1,8 or, in Python, dims={{{missing[0]!r}: [1, 8]}}"
            )
            continue
        try:
            for point in itertools.product(*grid.values()):
                bound.append(_bound(task, dict(zip(grid, point, strict=True))))
        except WorkloadError as error:
            mistakes.append(f"{place}{error}")
    if mistakes:
        raise ArgumentError("\n".join(mistakes[:50]))
    return bound


def require_memory(task: Task) -> None:
    """Measuring holds each tensor at least twice: for the candidate, and for the reference."""
    tensors = (*task.workload.inputs, *task.workload.stages)
    needed = 2 * sum(math.prod(cast("tuple[int]", t.shape)) * ITEM_BYTES[t.dtype] for t in tensors)
    memory = host.total_memory()
    if needed > memory:
        raise TuningError(
            f"measuring it needs at least {needed / 2**30:,.1f} GiB of memory, and this machine "
            f"has {memory / 2**30:,.1f}: tune a smaller size, whose schedule dispatch will share"
        )


def suffix(sizes: Mapping[str, int]) -> str:
    """What a name gains at these sizes, as in `ffn[n=7]`."""
    return f"[{','.join(f'{name}={size}' for name, size in sizes.items())}]" if sizes else ""


def _bound(task: Task, sizes: dict[str, int]) -> Task:
    if not sizes:
        return task
    workload = SampledWorkload(task.workload, sizes)
    name = None if task.name == task.workload.name else task.name + suffix(sizes)
    return Task(workload, task.target, name=name, weight=task.weight, footprint=task.footprint)


def checked_dims(dims: Dims | None) -> dict[str, list[int]]:
    if dims is not None and not isinstance(dims, Mapping):
        raise ArgumentError(f"dims maps names to sizes, as in {{'n': [1, 13]}}; it is not {dims!r}")
    checked = {}
    for name, given in (dims or {}).items():
        many = given if isinstance(given, Iterable) else [given]
        sizes = list(itertools.islice(many, MAX_TASKS + 1))
        if not sizes:
            raise ArgumentError(f"dimension {name!r} needs at least one size")
        for size in sizes:
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
                raise ArgumentError(f"sizes of {name!r} are whole numbers from 0 up, not {size!r}")
        checked[name] = list(dict.fromkeys(map(int, sizes)))
    return checked
