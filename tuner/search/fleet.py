"""Turn the tasks of one call into tasks for each kind of machine in a fleet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from registry.errors import ArgumentError
from registry.schedule import Task
from registry.target import KINDS, Target
from tuner.measure.fleet import cluster
from tuner.measure.fleet.fleet import Fleet
from tuner.measure.fleet.remote import FleetMeasurer
from tuner.search.settings import Settings


@contextlib.contextmanager
def on_ray(
    address: str, tasks: Sequence[Task], settings: Settings
) -> Iterator[tuple[Sequence[Task], Settings]]:
    """The tasks and settings for the driver, while the cluster's machines are held."""
    cluster.checked_address(address)
    target = settings.target
    if target not in KINDS:  # Which machine a bare kind means, only a node can say.
        Target.parse(target)
    wanted = list(dict.fromkeys(_wanted(task, target) for task in tasks))
    kinds = {text.split()[0] for text in wanted}
    if len(kinds) > 1:
        raise ArgumentError("a fleet measures either CPUs or GPUs: tune each in a call of its own")
    if not tasks:
        yield tasks, settings
        return
    with cluster.joined(address, gpus=KINDS[kinds.pop()].limits is not None) as discover:
        yield spread(Fleet(discover, wanted, settings.timeout), tasks, target, settings)


def spread(
    fleet: Fleet, tasks: Sequence[Task], target: Target | str, settings: Settings
) -> tuple[list[Task], Settings]:
    """Each task once for each kind of machine that fits it, and settings that measure there."""
    kinds = {text: fleet.targets(text) for text in {_wanted(task, target) for task in tasks}}
    theirs = [
        Task(task.workload, kind, name=task.name, weight=task.weight, footprint=task.footprint)
        for task in tasks
        for kind in kinds[_wanted(task, target)]
    ]
    measurer = functools.partial(FleetMeasurer, fleet)
    return theirs, dataclasses.replace(settings, measurer=measurer, fleet=fleet)


def _wanted(task: Task, target: Target | str) -> str:
    """Text for each node to read as its own. The driver's CPU is what a task has by default."""
    return str(target if task.target == Target.host() else task.target)
