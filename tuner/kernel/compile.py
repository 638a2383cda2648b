"""From a workload to a kernel: resolve its schedule, then build it."""

from __future__ import annotations

from collections.abc import Mapping

from registry.dispatch import Resolution, resolve
from registry.dispatch.sources import adopt
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from tuner.cpu.jit import require_runnable
from tuner.kernel.build import build
from tuner.kernel.kernel import Kernel


def compile(
    workload: Workload | Task | str,
    target: Target | str = "cpu",
    *,
    constants: Mapping[str, object] | None = None,
    schedule: Schedule | None = None,
) -> Kernel:
    """A kernel for `workload`, scheduled as the open `dispatch` blocks say.

    `constants` maps constant inputs' names to their values, which are copied; one that is left out
    stays an argument. A `schedule` bypasses dispatch, and keeps its target unless one is named.
    """
    task = Task.of(workload, target)
    if schedule is None:
        require_runnable(task.target)  # Before dispatch, which might go on to tune.
        resolution = resolve(task)
    else:
        if isinstance(schedule, Schedule) and target == "cpu" and task.target == Target.host():
            task = Task.of(task, schedule.target)
        own = adopt(task, schedule, "the schedule")
        resolution = Resolution("manual", task, own, source="the caller of compile")
    return build(resolution.schedule, constants, resolution)
