"""From a workload to a kernel: resolve its schedule, then build it."""

from __future__ import annotations

from collections.abc import Mapping

from registry.dispatch import Resolution, resolve
from registry.dispatch.sources import adopt
from registry.rules import for_every_size
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from tuner.kernel.build import build
from tuner.kernel.dynamic import DynamicKernel, build_dynamic
from tuner.kernel.kernel import Kernel
from tuner.kernel.samples import is_binding
from tuner.runtime.jit import require_runnable


def compile(
    workload: Workload | Task | str,
    target: Target | str = "cpu",
    *,
    constants: Mapping[str, object] | None = None,
    schedule: Schedule | None = None,
) -> Kernel | DynamicKernel:
    """A kernel for `workload`, scheduled as the open `dispatch` blocks say.

    `constants` maps constant inputs' names to their values, which are copied; one that is left out
    stays an argument. A `schedule` bypasses dispatch, and keeps its target unless one is named.
    """
    task = Task.of(workload, target)
    if schedule is None:
        _require_back_end(task)  # Before dispatch, which might go on to tune.
        if task.workload.dims:
            return build_dynamic(task, constants)
        resolution = resolve(task)
    else:
        if isinstance(schedule, Schedule) and target == "cpu" and task.target == Target.host():
            task = Task.of(task, schedule.target)
        if task.target.kind == "cuda":
            _require_back_end(task)
        own = adopt(task, _for_every_size(task.workload, schedule), "the schedule")
        resolution = Resolution("manual", task, own, source="the caller of compile")
        if task.workload.dims:
            return build_dynamic(task, constants, resolution)
    return build_for_target(resolution.schedule, constants, resolution)


def build_for_target(
    schedule: Schedule, constants: Mapping[str, object] | None, resolution: Resolution | None
) -> Kernel:
    if schedule.target.kind == "cuda":
        from tuner.backends.cuda.caller import build_for_cuda

        return build_for_cuda(schedule, constants, resolution)
    return build(schedule, constants, resolution)


def _require_back_end(task: Task) -> None:
    if task.target.kind == "cuda":
        from tuner.backends.cuda import nvrtc  # The CPU does not pay for this import.

        nvrtc.library(task.target.arch)
    else:
        require_runnable(task.target)


def _for_every_size(workload: Workload, schedule: Schedule) -> Schedule:
    """A schedule that was made for one size of a dynamic workload serves them all."""
    if workload.dims and isinstance(schedule, Schedule) and is_binding(workload, schedule.workload):
        return for_every_size(workload, schedule)
    return schedule
