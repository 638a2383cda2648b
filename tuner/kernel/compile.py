"""From a workload to a kernel: resolve its schedule, then build it."""

from __future__ import annotations

from collections.abc import Mapping

from registry.dispatch import Resolution
from registry.dispatch.sources import adopt
from registry.rules import for_every_size
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.kernel.code import code_of
from tuner.kernel.constants import checked_constants
from tuner.kernel.dynamic import DynamicKernel
from tuner.kernel.kernel import Kernel
from tuner.kernel.samples import is_binding
from tuner.kernel.selection import select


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
    given = None
    if schedule is not None:
        if isinstance(schedule, Schedule) and target == "cpu" and task.target == Target.host():
            task = Task.of(task, schedule.target)
        own = adopt(task, _for_every_size(task.workload, schedule), "the schedule")
        given = Resolution("manual", task, own, source="the caller of compile")
    if (backend := backend_for(task.target)).is_native:  # Only a model can be saved for elsewhere.
        backend.require_measurable(task.target)
    arrays = checked_constants(task.workload, task.target, constants)
    selection = select(task, arrays.keys_by_name, given)
    if not task.workload.dims:
        return build(selection.schedules[0], arrays, selection.resolution_for({}))
    return DynamicKernel(selection, [code_of(s, arrays) for s in selection.schedules], arrays)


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
