"""Carries a record's schedule from an outdated workload over to today's form of it."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, NamedTuple

from registry.errors import TunebookError
from registry.rules import derive
from registry.schedule import Schedule
from registry.store.record import compact_json, parse_target
from registry.workload import Workload
from registry.workload.outdated import MARKS, updated

# What a record becomes if its schedule cannot be carried over. It keeps its old trace.
FAILED: dict[str, Any] = {
    "status": "error",
    "error": "its steps are for an older definition of an operator: tune or commit it again",
    "seconds": None,
    "score": None,
}


class Change(NamedTuple):
    """A workload as it was stored, and as it is defined today."""

    old: Workload
    new: Workload

    @staticmethod
    def of(definition: str) -> Change | None:
        """None for a workload that is up to date, or damaged."""
        with contextlib.suppress(TunebookError):
            if any(mark in definition for mark in MARKS):
                old = Workload.from_json(definition)
                return Change(old, new) if (new := updated(old)) else None
        return None

    def carried(self, target: str, trace: str, decisions: str) -> tuple[str, str] | None:
        """The trace and decisions, as JSON. With the added stages inlined, the old steps give the
        loops that were measured. Where they no longer apply, the rules follow the decisions."""
        with contextlib.suppress(TunebookError, ValueError, TypeError, RecursionError):
            schedule = Schedule(self.new, parse_target(target))
            added = {stage.name: stage for stage in schedule.stages}
            old_stages = Schedule(self.old, schedule.target).stages
            handles = {x.handle: added.pop(x.name).handle for x in old_stages if x.name in added}

            def renamed(text: str) -> Any:
                def root(found: re.Match[str]) -> str:
                    if found[0].startswith("r"):  # What the step of this number made
                        return f"r{int(found[0][1:]) + len(added)}"
                    return handles.get(found[0], "unused")

                return json.loads(re.sub(r'(?<=")[rs]\d+(?=[".])', root, text))

            chosen = dict(renamed(decisions))
            with contextlib.suppress(TunebookError):
                for stage in added.values():
                    stage.inline()
                for step in renamed(trace):
                    schedule.steps.apply(step)
                return compact_json(schedule.steps.trace), compact_json(chosen)
            if chosen:
                schedule = derive(self.new, schedule.target, chosen)
                return compact_json(schedule.steps.trace), compact_json(schedule.decisions)
        return None
