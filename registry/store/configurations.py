"""The records of users' own kernels. A target here is text, and need not be one of ours."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from registry.errors import TunebookError
from registry.store import commits, lookups
from registry.store.connection.database import Database
from registry.store.record import CUSTOM, Check, Record, compact_json, storable
from registry.store.tables import records, targets, workloads
from registry.workload.custom import CustomWorkload, plain


class Configurations:
    """Reads and writes them, as `Registry.configurations`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def start_run(self, target: str, version: str, seed: object, note: str | None) -> str:
        return commits.start_run(self._database, target, version[:200], seed, note, None, CUSTOM)

    def commit(
        self,
        workload: CustomWorkload,
        target: str,
        config: Mapping[str, Any],
        outcome: Mapping[str, Any] | None,
        *,
        run: str | None = None,
        note: str | None = None,
        check: Check | None = None,
        replacing: Sequence[str] = (),
    ) -> Record:
        """Store a trial. Without an `outcome`, the record is manual and pinned."""
        fields = {"workload_hash": workload.hash, "target_name": storable(target), "check": check}
        fields |= {"trace_json": compact_json(plain(config)), **(outcome or commits.UNMEASURED)}
        origin, definitions = "tuned" if outcome else "manual", {workload.hash: workload}
        first = partial(_remove, ids=replacing) if replacing else None
        return commits.store(self._database, definitions, [fields], origin, run, note, first)[0]

    def discard(self, provisional: Record) -> None:
        self._database.write(partial(_remove, ids=[provisional.id]))

    def ranked(self, workload: CustomWorkload, target: str, limit: int) -> list[Record]:
        """The pin that applies, then the records by score."""

        def read(connection: sa.Connection) -> list[Record]:
            task = lookups.task_key(workload.hash, target, CUSTOM)
            found = lookups.fetch(connection, lookups.RANKED, {**task, "limit": limit})
            return list(dict.fromkeys([*lookups.pins_for(connection, task)[:1], *found]))

        return self._database.read(read)

    def history(self, workload: CustomWorkload, target: str) -> list[Record]:
        """The live records, failures included, oldest first."""
        task = lookups.task_key(workload.hash, target, CUSTOM)
        return self._database.read(partial(lookups.fetch, query=lookups.HISTORY, values=task))

    def namesakes(self, workload: CustomWorkload) -> list[tuple[CustomWorkload, str]]:
        """The stored tasks of this kernel, at any key, version and target."""
        query = sa.select(workloads.c.definition, targets.c.name).select_from(lookups.TASKS)
        query = query.where(workloads.c.anchor_hash == workload.anchor_hash)
        query = query.order_by(workloads.c.id.desc(), targets.c.name)
        found = []
        for definition, target in self._database.read(partial(lookups.typed_rows, query=query)):
            with contextlib.suppress(TunebookError):
                found.append((CustomWorkload.from_json(definition), target))
        return found


def _remove(connection: sa.Connection, ids: Sequence[str]) -> None:
    """Provisional records leave no trace."""
    connection.execute(records.delete().where(records.c.id.in_(ids)))
