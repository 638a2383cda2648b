"""A tag lists the records that were served when it was made, so no later change reaches it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.errors import ArgumentError, RegistryError
from registry.store import events, frontier, lookups, plan_lookups, queries, writes
from registry.store.connection.database import Database
from registry.store.events import Event
from registry.store.record import MODEL, Record
from registry.store.tables import records

MOST_RECORDS = 200_000  # Their ids fit one line of an export.
_NAME = re.compile(r"\w[\w.+/-]{0,99}")


class Change(NamedTuple):
    """A task that is served differently. A record is None where there is none.

    For a model, they are the plans at the largest budget that gets another one."""

    workload_name: str
    workload_hash: str
    target: str
    before: Record | None
    after: Record | None


def make(database: Database, name: str, note: str | None) -> Event:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f"a tag's name has up to 100 letters, digits and any of . + / - _, not {name!r}"
        )
    database.require_writable()
    # Replaying takes too long for a transaction, so a prune in between is looked for afterwards.
    tasks = queries.matching_tasks(database, {})
    served = [x for task in tasks for x in database.read(partial(_served, task=task))]
    if len(served) > MOST_RECORDS:
        raise RegistryError(f"a tag holds up to {MOST_RECORDS:,} records, not {len(served):,}")
    event = events.new("tag", name, note, " ".join(x.id + "*" * x.pinned for x in served))

    def work(connection: sa.Connection) -> None:
        if any(x.subject == name and x != event for x in events.standing(connection, "tag")):
            raise RegistryError(f"the tag {name} exists: choose another name, or delete it first")
        if len(writes.stored_ids(connection, events.listed(event))) < len(served):
            raise RegistryError("the registry was pruned while it was being tagged: try again")
        writes.log(connection, event)

    database.write(work, exclusive=True)
    return event


def find(database: Database, name: str) -> Event:
    """The tag with this name, or else with an id that starts so."""
    tags = database.read(lambda connection: events.standing(connection, "tag"))
    found = [tag for tag in tags if tag.subject == name]
    found = found or [tag for tag in tags if len(str(name)) >= 8 and tag.id.startswith(str(name))]
    if not found:
        names = ", ".join(tag.subject for tag in tags[-20:]) or "none"
        raise RegistryError(f"{database.location} has no tag {name!r}. Its latest are: {names}")
    if len(found) > 1:
        choices = "; ".join(f"{x.id[:8]} by {x.user} on {x.created:%Y-%m-%d}" for x in found)
        raise RegistryError(
            f"merging brought several tags named {name}: {choices}. Give an id, or delete some"
        )
    return found[0]


def records_of(database: Database, tag: Event) -> list[Record]:
    """The tag's records, live and pinned as they were when it was made."""
    listed, found = events.listed(tag), dict[str, Record]()
    for chunk in writes.chunks(listed):
        query = lookups.RECORDS.where(records.c.id.in_(chunk))
        found |= {x.id: x for x in database.read(partial(lookups.fetch, query=query))}
    if missing := len(listed) - len(found):
        raise RegistryError(
            f"{database.location} lacks {missing:,} of the records of the tag {tag.subject}: "
            "import a whole export of the registry in which it was made"
        )
    then: dict[str, Any] = {"retired": False, "withdrawn": False}
    return [dataclasses.replace(found[id], pinned=pinned, **then) for id, pinned in listed.items()]


def changes(before: Iterable[Record], after: Iterable[Record]) -> Iterator[Change]:
    """The tasks whose best records differ. A record that was only timed again is no change.

    Each side has a task's best record before its others."""
    tasks: dict[tuple[str, str], tuple[list[Record], list[Record]]] = {}
    for side, given in enumerate((before, after)):
        for record in given:
            tasks.setdefault((record.workload_hash, record.target_name), ([], []))[side].append(
                record
            )
    for key, (old, new) in tasks.items():
        latest, a, b = (new or old)[0], next(iter(old), None), next(iter(new), None)
        if latest.dialect == MODEL:
            a, b = frontier.difference(old, new) or (None, None)
        if (a and a.trace_json) != (b and b.trace_json):
            yield Change(latest.workload_name, *key, a, b)


def _served(connection: sa.Connection, task: dict[str, Any]) -> list[Record]:
    """The pin, the best record that replays, and the best that a strict block would take."""
    found = lookups.fetch(connection, lookups.PIN_OF_TASK, task)
    if task["dialect"] == MODEL:
        return list(dict.fromkeys([*found, *plan_lookups.leaders(connection, task)]))
    for limit in (4, lookups.NO_LIMIT):
        ranked = lookups.fetch(connection, lookups.RANKED, {**task, "limit": limit})
        best = next((x for x in ranked if not x.damage()), None)
        strict = next((x for x in ranked if x.is_strict and not x.damage()), None)
        if strict or len(ranked) < limit:
            break
    return list(dict.fromkeys([*found, *filter(None, (best, strict))]))
