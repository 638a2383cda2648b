"""The ways in which a record's schedule is carried to another size, neighbour or machine.

replayed   Every step, with factors clamped to the new extents
anchor     The steps on the anchor, with the other stages placed by the default rules
refitted   The search's decisions, each moved to the nearest that the rules offer here
resized    The search's decisions on structure, with tiles and blocks sized by the rules
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from registry.dispatch.relatives import Neighbour
from registry.dispatch.resolution import Adaptation
from registry.errors import ScheduleError
from registry.rules import complete, derive, strict_rules
from registry.schedule import Schedule, Task, replay, replay_anchor

if TYPE_CHECKING:
    from registry.store import Record


@dataclass(frozen=True, eq=False)
class Lender:
    """A relative's best record. Without `same_family`, only its anchor is like the task's."""

    neighbour: Neighbour
    record: Record
    same_family: bool


def replayed(task: Task, lender: Lender) -> tuple[Adaptation, Schedule] | None:
    """The record's own steps, and so the tiles that were measured; None if they do not fit.

    Raises ScheduleError if the record is damaged.
    """
    record = lender.record
    trace, _ = record.trace, record.decisions
    if lender.same_family:
        with contextlib.suppress(ScheduleError):
            return "replayed", complete(replay(task.workload, task.target, trace))
    own = at_home(record)
    with contextlib.suppress(ScheduleError):
        return "anchor", complete(replay_anchor(task.workload, task.target, own))
    return None


def refitted(task: Task, lender: Lender, *, keep_sizes: bool) -> Schedule | None:
    """The rules run again with the record's decisions; None if the rules did not make it.

    Sizes that are kept move to the nearest on offer. Otherwise only the structure is kept (which
    loop fills the vectors, what is packed and where), and the rules size the tiles and blocks.
    """
    if not lender.record.decisions:
        return None
    decisions = decisions_for(task, lender.record, lender.same_family)
    if not keep_sizes:
        decisions = {name: value for name, value in decisions.items() if type(value) is not int}
    rules = strict_rules(task.target) if lender.neighbour.source.strict else None
    return derive(task.workload, task.target, decisions, rules)


def at_home(record: Record) -> Schedule:
    """A record's schedule on its own workload and target. It is shared, so must not be changed."""
    return _at_home(record, record.definition)


# Records compare by all of their contents but the definition, so a changed row is never mistaken.
@functools.lru_cache(maxsize=256)
def _at_home(record: Record, definition: str | None) -> Schedule:
    return replay(record.workload, record.target, record.trace, record.decisions)


def decisions_for(task: Task, record: Record, same_family: bool) -> dict[str, Any]:
    """The record's decisions, under the names that the task's stages give them.

    A name starts with its stage. From another family only the anchor's decisions carry over, and
    those of stages that a step made.
    """
    if same_family:
        return record.decisions
    theirs, ours = at_home(record).anchor.handle, Schedule(task.workload, task.target).anchor.handle
    kept = {}
    for name, value in record.decisions.items():
        stage, _, rest = name.partition(".")
        if stage == theirs:
            kept[f"{ours}.{rest}"] = value
        elif not stage.startswith("s"):
            kept[name] = value
    return kept
