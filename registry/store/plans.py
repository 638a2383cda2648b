"""The plans of models. Each is a record of the `model` dialect, and has a history as any other."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import sqlalchemy as sa

from registry.errors import ArgumentError, TunebookError
from registry.store import calibrations, commits, lookups, plan_lookups
from registry.store.connection.database import Database
from registry.store.frontier import frontier
from registry.store.model_plan import MOST_CALIBRATION_BYTES, Calibration, ModelPlan
from registry.store.record import MODEL, Record, parse_target
from registry.store.tables import records
from registry.target import Target
from registry.workload.model_key import ModelKey, graph_family

# A plan within these fits one line of an export.
_MOST_CHARACTERS, _MOST_VALUES = 7_000_000, 240_000


class Plannable(Protocol):
    """A model, as `Registry.commit_plan` needs it. The registry cannot import the tuner's."""

    def manual_plans(
        self, precisions: Mapping[str, str], samples: Any, target: Target
    ) -> Sequence[tuple[ModelKey, ModelPlan, float | None]]:
        """For each of its graphs, the main one first: its key, the plan with these precisions, and
        its seconds with that plan if known."""


class Plans:
    """Reads and writes them, as `Registry.plans`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._written: set[str] = set()  # Calibrations. One search stores many plans with each.

    def start_run(self, target: Target | str, compiler: str, seed: object, note: str | None) -> str:
        machine = Target.parse(target)
        return commits.start_run(self._database, machine, compiler, seed, note, None, MODEL)

    def commit(
        self,
        key: ModelKey,
        target: Target | str,
        plan: ModelPlan,
        seconds: float | None,
        *,
        run: str | None = None,
        manual: bool = False,
        note: str | None = None,
        replacing: Iterable[Record | str] = (),
    ) -> Record:
        """Store a plan with its calibration. A `manual` one is pinned, and need not be measured.

        The plans in `replacing`, or with those ids, lose their times, and so are no longer served.
        A pinned one stays as it is. Reverting `run` brings them back."""
        self._database.require_writable()
        if plan.error is None and not manual:
            raise ArgumentError("only a manual plan may be stored without its error")
        untimed = manual and seconds is None
        result = commits.UNMEASURED if untimed else commits.outcome("ok", seconds, None, None)
        fields = {"workload_hash": key.hash, "target_name": str(Target.parse(target))}
        fields |= zip(("trace_json", "decisions_json"), _exportable(plan), strict=True)
        replaced = [x if isinstance(x, str) else x.id for x in replacing]

        def beforehand(connection: sa.Connection) -> None:
            if plan.calibration:
                self._add(connection, plan.calibration)
            timed = records.c.id.in_(replaced), lookups.LIVE, lookups.MEASURED
            for old in lookups.fetch(connection, lookups.RECORDS.where(*timed)) if replaced else ():
                if old.workload_hash == key.hash and not old.pinned:
                    commits.unrank(connection, old, run)

        origin = "manual" if manual else "tuned" if run else "user"
        rows = [{**fields, **result}]
        (record,) = commits.store(
            self._database, {key.hash: key}, rows, origin, run, note, beforehand
        )
        self._written.update(filter(None, [record.outline.calibration]))
        return record

    def stored(self, key: ModelKey, target: Target | str) -> list[Record]:
        """The live plans, fastest first, and then the manual ones that were never timed.

        They are not checked: `record.plan` raises `ScheduleError` if one is damaged."""
        task = _task(key, target)

        def read(connection: sa.Connection) -> list[Record]:
            ranked = lookups.fetch(connection, lookups.RANKED, {**task, "limit": lookups.NO_LIMIT})
            return ranked + lookups.fetch(connection, _UNTIMED, task)

        return self._database.read(read)

    def frontier(self, key: ModelKey, target: Target | str) -> list[Record]:
        """The plans that no other beats in both time and error, by rising error. The fastest that
        is not lossy is always among them."""
        return frontier(self._database.read(partial(plan_lookups.sound, task=_task(key, target))))

    def pins(self, key: ModelKey, target: Target | str) -> list[Record]:
        """Those on this machine at any thread count. The first, at the nearest count, applies."""
        return self._database.read(partial(lookups.pins_for, task=_task(key, target)))

    def relatives(self, key: ModelKey, target: Target | str) -> list[tuple[ModelKey, str, Record]]:
        """The sound, live plans of the same graph, but for those of this key and target.

        The same weights come first, and within each, the nearest targets."""
        own = Target.parse(target)
        places = [x for x in self.of_graph(key.graph) if (x[0].hash, x[1]) != (key.hash, own)]
        places.sort(key=lambda x: (x[0].hash != key.hash, own.remoteness(x[1])))
        present = self.calibration_digests()
        return [
            (other, record.target_name, record)
            for other, machine in places
            for record in self.stored(other, machine)
            if not record.damage() and not calibrations.is_lacking(record, present)
        ]

    def plan(self, record: Record) -> ModelPlan:
        """With its calibration. Raises `ScheduleError` if either is damaged or missing."""
        plan, digest = record.plan, record.outline.calibration
        if digest is None:
            return plan
        calibration = calibrations.parse(self.calibration_data(digest), digest)
        return dataclasses.replace(plan, calibration=calibration)

    def has_any(self) -> bool:
        return self._database.read(lambda c: c.scalar(plan_lookups.ANY)) is not None

    def of_graph(self, graph: str) -> list[tuple[ModelKey, Target]]:
        """The models with this graph that have had plans, and where. The newest come first."""
        values = {"family": graph_family(graph)}
        read = partial(lookups.typed_rows, query=plan_lookups.OF_FAMILY, values=values)
        found = []
        for definition, name, target in self._database.read(read):
            with contextlib.suppress(TunebookError):  # `check` reports a damaged row.
                key = dataclasses.replace(ModelKey.from_json(definition), name=name)
                found.append((key, parse_target(target)))
        return found

    # The layer under `registry.exchange`

    def calibration_digests(self) -> set[str]:
        return self._database.read(calibrations.digests)

    def calibration_data(self, digest: str) -> bytes | None:
        return self._database.read(partial(calibrations.data, digest=digest))

    def merge_calibration(self, digest: str, data: bytes) -> None:
        self._database.write(partial(calibrations.add, digest=digest, content=data), exclusive=True)

    def _add(self, connection: sa.Connection, calibration: Calibration) -> None:
        digest = calibration.digest
        if digest in self._written and digest in calibrations.digests(connection):
            return
        if len(data := calibration.to_bytes()) > MOST_CALIBRATION_BYTES:
            raise ArgumentError(
                f"a calibration holds up to {MOST_CALIBRATION_BYTES:,} bytes, not {len(data):,}"
            )
        calibrations.add(connection, digest, data)


_UNTIMED = lookups.HISTORY.where(
    ~lookups.MEASURED, records.c.status == "ok", records.c.origin == "manual"
)


def _task(key: ModelKey, target: Target | str) -> dict[str, Any]:
    return lookups.task_key(key.hash, Target.parse(target), MODEL)


def _exportable(plan: ModelPlan) -> tuple[str, str]:
    whole = "".join(texts := plan.to_json())
    if len(whole) > _MOST_CHARACTERS or sum(map(whole.count, ",[{")) > _MOST_VALUES:
        layers = max(len(plan.layers), len(plan.precisions))
        raise ArgumentError(f"a plan of {layers:,} layers is too large to store: split the model")
    return texts
