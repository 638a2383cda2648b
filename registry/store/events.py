"""What was done to a registry: when, by whom and why. Events are only ever added."""

from __future__ import annotations

import getpass
import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import sqlalchemy as sa

from registry.errors import ArgumentError
from registry.store.lookups import typed_rows
from registry.store.record import storable
from registry.store.tables import events

MAX_NOTE = 4000
ALL = events.select().order_by(events.c.created, events.c.id)


@dataclass(frozen=True)
class Event:
    """What `subject` and `detail` hold, for each `kind`:

    | run             | its target                 |                                          |
    | commit          | the first workload's hash  | how many records, all made at `created`  |
    | pin, demote     | the record's first version |                                          |
    | unpin           | the record's first version | the run or commit that displaced it      |
    | tag             | its name                   | the records' ids, with `*` after a pin's |
    | revert, restore | the id of a run or event   | the ids of the pins that a revert took   |
    | rename          | a workload's hash          | its new name                             |
    | delete          | a workload's hash          | the ids of the pins that it took         |
    """

    id: str
    kind: str
    subject: str
    created: datetime
    user: str | None = None
    host: str | None = None
    note: str | None = None
    detail: str | None = field(default=None, repr=False)


def new_id() -> str:
    return secrets.token_hex(16)


def author() -> tuple[str, str]:
    """The user and the host."""
    try:
        user = os.environ.get("TUNEBOOK_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        user = str(os.getuid())
    return storable(user)[:200], storable(socket.gethostname())


def checked_note(note: object) -> str | None:
    if note is not None and (not isinstance(note, str) or len(note) > MAX_NOTE):
        raise ArgumentError(f"a note is text of at most {MAX_NOTE:,} characters")
    return None if note is None else storable(note)


def new(
    kind: str,
    subject: str,
    note: str | None,
    detail: str | None = None,
    created: datetime | None = None,
) -> Event:
    moment = created or datetime.now(UTC)
    return Event(new_id(), kind, subject, moment, *author(), checked_note(note), detail)


def rows_of(given: Iterable[Event]) -> list[dict[str, object]]:
    return [dict(zip(events.c.keys(), vars(event).values(), strict=True)) for event in given]


def read(connection: sa.Connection, *kinds: str) -> list[Event]:
    """Oldest first. Without `kinds`, all."""
    query = ALL.where(events.c.kind.in_(kinds)) if kinds else ALL
    return [Event(*row) for row in typed_rows(connection, query)]


def reverted(connection: sa.Connection) -> dict[str, Event]:
    """The revert that stands, by the id of each run or event that has one."""
    latest = {event.subject: event for event in read(connection, "revert", "restore")}
    return {subject: event for subject, event in latest.items() if event.kind == "revert"}


def standing(connection: sa.Connection, kind: str) -> list[Event]:
    found = read(connection, kind)
    gone = reverted(connection) if found else {}
    return [event for event in found if event.id not in gone]


def listed(event: Event) -> dict[str, bool]:
    """The records of a tag, each with whether it is pinned."""
    return {word.rstrip("*"): word.endswith("*") for word in (event.detail or "").split()}
