"""What was done to a registry: when, by whom and why. Events are only ever added.

Clocks differ, so `created` is only shown. Each run, record and event takes a `turn`, which is above
that of everything in its registry, and so above all that it had seen. An entry that ends others
names them in `seen`. Entries from before revision 0004 have neither, and come first.
"""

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
from registry.store.tables import events, records, runs

MAX_NOTE = 4000
LAST_TURN = 2**53  # JSON readers keep larger whole numbers inexactly.
INVENTORY = "inventory"
_LATEST_TURNS = sa.select(
    *(sa.select(sa.func.max(table.c.turn)).scalar_subquery() for table in (runs, records, events))
)


@dataclass(frozen=True)
class Event:
    """What the fields hold, for each `kind`:

    | kind       | subject                   | detail                     | seen                 |
    | run        | its target                |                            |                      |
    | commit     | the first workload's hash | how many records           |                      |
    | pin, unpin | a record's first version  | its run or commits, if any | the pinnings it ends |
    | demote     | a record's first version  |                            |                      |
    | tag        | its name                  | records, a pin with `*`    |                      |
    | revert     | the id of a run or event  |                            |                      |
    | restore    | the id of a run or event  |                            | the reverts it lifts |
    | rename     | a workload's hash         | its new name               |                      |
    | delete     | a workload's hash         |                            | inventories          |
    | inventory  | a workload's hash         | see `outcomes`             | first versions       |

    An inventory lists records that a prune or a deletion saw. It is not shown in the log.
    """

    id: str
    kind: str
    subject: str
    created: datetime
    user: str | None = None
    host: str | None = None
    note: str | None = None
    detail: str | None = field(default=None, repr=False)
    turn: int | None = field(default=None, repr=False, compare=False)
    seen: str | None = field(default=None, repr=False, compare=False)
    workload_hash: str | None = field(default=None, repr=False)  # Of a pin, unpin or inventory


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
    workload_hash: str | None = None,
    seen: Iterable[str] = (),
) -> Event:
    """An event signed by this user. Its `turn` is assigned when it is stored."""
    signed = datetime.now(UTC), *author(), checked_note(note)
    return Event(new_id(), kind, subject, *signed, detail, None, id_list(seen), workload_hash)


def next_turn(connection: sa.Connection, count: int = 1) -> int:
    """The first of `count` turns that follow everything here."""
    latest: int = max(turn or 0 for turn in connection.execute(_LATEST_TURNS).one())
    return min(latest, LAST_TURN - count) + 1


def order(event: Event) -> tuple[object, ...]:
    """The log's sort key. Equal turns come from merges, and must sort alike in every registry."""
    if event.turn is None:
        return -1, event.created, event.id
    return event.turn, event.subject, event.id


def id_list(given: Iterable[str]) -> str | None:
    return " ".join(sorted(set(given))) or None


def ids(text: str | None) -> set[str]:
    return set((text or "").split())


def read(connection: sa.Connection, *kinds: str) -> list[Event]:
    """Oldest first. Without `kinds`, all."""
    return matching(connection, *([events.c.kind.in_(kinds)] if kinds else []))


def matching(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Event]:
    """Oldest first."""
    rows = typed_rows(connection, events.select().where(*conditions))
    return sorted((Event(*row) for row in rows), key=order)


def inventories(connection: sa.Connection, workload_hash: str) -> list[Event]:
    return matching(connection, events.c.workload_hash == workload_hash, events.c.kind == INVENTORY)


def reverted(connection: sa.Connection) -> dict[str, list[Event]]:
    """The reverts that are still in force, by the id of the run or event that they undo."""
    standing: dict[str, list[Event]] = {}
    for event in read(connection, "revert", "restore"):
        earlier = [] if event.turn is None else standing.get(event.subject, [])
        standing[event.subject] = [x for x in earlier if x.id not in ids(event.seen)]
        standing[event.subject] += [event] * (event.kind == "revert")
    return {subject: reverts for subject, reverts in standing.items() if reverts}


def standing(connection: sa.Connection, kind: str) -> list[Event]:
    found = read(connection, kind)
    gone = reverted(connection) if found else {}
    return [event for event in found if event.id not in gone]


def listed(event: Event) -> dict[str, bool]:
    """The records of a tag, each with whether it is pinned."""
    return {word.rstrip("*"): word.endswith("*") for word in (event.detail or "").split()}
