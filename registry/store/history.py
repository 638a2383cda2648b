"""The part of `Registry` that tells who changed what, and freezes and undoes changes."""

from __future__ import annotations

from functools import partial

from registry.errors import ArgumentError, RegistryError
from registry.store import events, queries, reverting, tables, tags
from registry.store.connection.database import Database
from registry.store.events import Event
from registry.store.queries import WorkloadLike
from registry.store.record import Record, storable
from registry.store.tags import Change
from registry.workload.validate import valid_name


class History:
    _database: Database

    def log(self, limit: int | None = None) -> list[Event]:
        """Runs, commits, pins, unpins, demotions, reverts, tags, renamings and deletions, newest
        first."""
        runs = (
            Event(x.id, "run", x.target, x.created, x.user, x.host, x.note, turn=x.turn)
            for x in queries.stored_runs(self._database)
        )
        is_shown = tables.events.c.kind != events.INVENTORY
        others = self._database.read(lambda connection: events.matching(connection, is_shown))
        found = sorted([*runs, *others], key=events.order, reverse=True)
        return found if limit is None else found[: queries.checked_count(limit, "limit")]

    def events(self, *kinds: str) -> list[Event]:
        """The log's entries other than runs, oldest first."""
        return self._database.read(lambda connection: events.read(connection, *kinds))

    def tag(self, name: str, *, note: str | None = None) -> Event:
        """Give a name to what is served now. `at` serves that from then on."""
        return tags.make(self._database, name, note)

    def tags(self) -> list[Event]:
        """Oldest first. The `subject` of each is its name."""
        return self._database.read(partial(events.standing, kind="tag"))

    def untag(self, name: str, *, note: str | None = None) -> None:
        """Free the name, and let `prune` remove the tag's records."""
        self.revert(tags.find(self._database, name).id, note=note)

    def diff(self, tag: str, other: str | None = None) -> list[Change]:
        """An item for each task that is served differently now, or at the tag `other`."""
        now = queries.top(self._database, 1, {}) if other is None else self._leaders(other)
        return list(tags.changes(self._leaders(tag), now))

    def revert(self, run_id: str | Record, *, undo: bool = False, note: str | None = None) -> Event:
        """Stop serving what a run stored or retimed, or with `undo` serve it again.

        The id of a commit or a deletion will do too, and so will a record for what stored it.
        Returns that entry of the log.
        """
        self._database.require_writable()
        subject = self._revertible(run_id)
        event = events.new("restore" if undo else "revert", subject.id, note)
        self._database.write(partial(reverting.revert, event=event), exclusive=True)
        return subject

    def rename(self, workload: WorkloadLike, name: str, *, note: str | None = None) -> None:
        """Change the name under which a stored workload is listed."""
        name = storable(valid_name(name, "a workload"))
        event = events.new("rename", self._stored_hash(workload), note, name)
        self._database.write(partial(reverting.rename, event=event), exclusive=True)

    def delete(self, workload: WorkloadLike, *, note: str | None = None) -> Event:
        """Stop serving and listing a workload's records, on every target. `prune` removes them."""
        event = events.new("delete", self._stored_hash(workload), note)
        self._database.write(partial(reverting.delete, event=event), exclusive=True)
        return event

    def _leaders(self, tag: str) -> list[Record]:
        return tags.records_of(self._database, tags.find(self._database, tag))

    def _stored_hash(self, workload: WorkloadLike) -> str:
        found = [x.hash for x in queries.stored_workloads(self._database, {"workload": workload})]
        if len(found) != 1:
            many = "several stored workloads match" if found else "no stored workload matches"
            raise RegistryError(f"{many} {workload!r}: `tunebook list` shows them")
        return found[0]

    def _revertible(self, what: str | Record) -> Event:
        known = [x for x in self.log() if x.kind in ("run", "commit", "delete", "tag")]
        if isinstance(what, Record):
            found = [x for x in known if x.id == (what.run or what.source)] or [
                x for x in known if x.kind == "commit" and x.created == what.created
            ]
        elif queries.is_hash(what):
            found = [x for x in known if x.id.startswith(what)]
        else:
            raise ArgumentError(f"revert takes the id of a run, or a record, not {what!r}")
        if len(found) > 1:
            raise RegistryError(f"several ids in the log start with {what!r}: give more of it")
        if not found:
            name = f"record {what.id[:8]}" if isinstance(what, Record) else repr(what)
            raise RegistryError(f"no run, commit or deletion matches {name}: see `tunebook log`")
        return found[0]
