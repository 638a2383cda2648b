"""The part of `Registry` that lists what is stored."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator
from typing import Unpack

from registry.errors import TunebookError
from registry.store import bare_pins, frontier, queries
from registry.store.history import History
from registry.store.queries import Failure, Filters, checked_count
from registry.store.record import (
    MODEL,
    NATIVE,
    DamagedRecordWarning,
    PinChange,
    Record,
    Run,
    StoredWorkload,
    parse_target,
    parse_workload,
)
from registry.target import Target
from registry.workload import Workload


class Browsing(History):
    def record(self, id: str) -> Record:
        """The one record whose id starts with `id`, even if it is retired."""
        return queries.record(self._database, id)

    def find(
        self,
        *,
        top: int | None = None,
        retired: bool = False,
        plans: bool = False,
        **filters: Unpack[Filters],
    ) -> Iterator[Record]:
        """Stream the matching records of every dialect, failures included, in order of arrival.

        With `top`, only the best so many of each workload and target. First comes the pin that
        dispatch serves, even one that was made for another thread count.

        Models' plans come only with `plans` or `dialect="model"`, and then `top` stands for a
        model's pin and its whole frontier.
        """
        plans = plans or filters.get("dialect") == MODEL
        if top is None:
            return queries.stream(self._database, retired, filters, plans)
        return queries.served(self._database, checked_count(top, "top", 1), filters, plans)

    def failures(self, **filters: Unpack[Filters]) -> list[Failure]:
        """The failures among the matching records, by cause, the commonest first."""
        return queries.failures(self._database, filters)

    def workloads(self) -> list[Workload]:
        """tunebook's own stored workloads. A damaged one is skipped with a warning."""
        found = []
        deleted = {x.subject for x in self.events("delete")}
        for stored in queries.stored_workloads(self._database, {"dialect": NATIVE}):
            if stored.hash in deleted and not any(self.find(workload=stored.hash)):
                continue
            try:
                found.append(parse_workload(stored.definition))
            except TunebookError as error:
                warnings.warn(f"skipping workload {stored.hash}: {error}", DamagedRecordWarning, 2)
        return found

    def models(self, name: str | None = None) -> list[frontier.StoredModel]:
        """Each model that has plans, once for each target. `*` and `?` are wildcards."""
        return frontier.by_model(self.find(top=1, dialect=MODEL, name=name))

    def definitions(
        self, *, known: Container[str] = (), **filters: Unpack[Filters]
    ) -> Iterator[StoredWorkload]:
        """The unparsed rows of `workloads`, of every dialect, but for the `known` hashes."""
        return queries.stored_workloads(self._database, filters, known)

    def targets(self) -> list[Target]:
        """The targets for which tunebook's own records were stored."""
        tasks = queries.matching_tasks(self._database, {"dialect": NATIVE})
        return [parse_target(name) for name in sorted({task["target"] for task in tasks})]

    def runs(self) -> list[Run]:
        return queries.stored_runs(self._database)

    def pin_changes(self) -> list[PinChange]:
        """The pinnings and unpinnings that have no turn in the log, oldest first."""
        return self._database.read(bare_pins.changes)
