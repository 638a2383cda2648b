"""From a workload to a kernel: resolve its schedule, then build it."""

from __future__ import annotations

from collections.abc import Mapping

from registry.dispatch import Resolution, resolve
from registry.dispatch.sources import adopt
from registry.rules import for_every_size
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.kernel.code import code_of
from tuner.kernel.constants import checked_constants
from tuner.kernel.dynamic import DynamicKernel, build_dynamic
from tuner.kernel.kernel import Kernel
from tuner.kernel.samples import is_binding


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
        backend_for(task.target).toolchain(task.target)  # Fails before dispatch goes on to tune.
        if task.workload.dims:
            return build_dynamic(task, constants)
        resolution = resolve(task)
    else:
        if isinstance(schedule, Schedule) and target == "cpu" and task.target == Target.host():
            task = Task.of(task, schedule.target)
        own = adopt(task, _for_every_size(task.workload, schedule), "the schedule")
        resolution = Resolution("manual", task, own, source="the caller of compile")
        if task.workload.dims:
            return build_dynamic(task, constants, resolution)
    return build(resolution.schedule, constants, resolution)


def build(
    schedule: Schedule,
    constants: Mapping[str, object] | None = None,
    resolution: Resolution | None = None,
) -> Kernel:
    """The kernel keeps no reference to `constants`; those left out of it stay arguments."""
    target = schedule.target
    arrays = checked_constants(schedule.workload, target, constants)
    module = backend_for(target).load(code_of(schedule, arrays), target, arrays, {})
    return Kernel(schedule, module, {}, resolution)


def _for_every_size(workload: Workload, schedule: Schedule) -> Schedule:
    """A schedule that was made for one size of a dynamic workload serves them all."""
    if workload.dims and isinstance(schedule, Schedule) and is_binding(workload, schedule.workload):
        return for_every_size(workload, schedule)
    return schedule
