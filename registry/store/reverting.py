"""Takes a run, a commit or a workload's records out of effect, and puts them back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from registry.store import events, pinning, withdrawals, writes
from registry.store.events import Event
from registry.store.lookups import FIRST
from registry.store.tables import records, workloads

_INVENTORY_IDS = 50_000  # So many ids fit one line of an export.


def revert(connection: sa.Connection, event: Event) -> None:
    """Log and apply a revert, or a restore, which lifts the reverts now in force."""
    standing = events.reverted(connection).get(event.subject, [])
    if bool(standing) == (event.kind == "restore"):
        seen = events.id_list(x.id for x in standing)
        apply(connection, [writes.log(connection, dataclasses.replace(event, seen=seen))])


def delete(connection: sa.Connection, event: Event) -> None:
    """The deletion takes the records that are here or were pruned here, and no others."""
    own = sa.select(FIRST).join(workloads, workloads.c.id == records.c.workload_id)
    firsts = connection.scalars(own.where(workloads.c.hash == event.subject)).all()
    seen = events.id_list(x.id for x in take_inventory(connection, event.subject, firsts))
    apply(connection, [writes.log(connection, dataclasses.replace(event, seen=seen))])


def rename(connection: sa.Connection, event: Event) -> None:
    writes.log(connection, event)
    writes.apply_names(connection)


def take_inventory(
    connection: sa.Connection, workload_hash: str, firsts: Iterable[str]
) -> list[Event]:
    """Note that these records were seen, and return all the workload's inventories."""
    found = events.inventories(connection, workload_hash)
    unlisted = set(firsts).difference(*(events.ids(x.seen) for x in found))
    for chunk in writes.chunks(unlisted, _INVENTORY_IDS):
        event = events.new(events.INVENTORY, workload_hash, None, None, workload_hash, chunk)
        found.append(writes.log(connection, event))
    return found


def apply(connection: sa.Connection, happened: Sequence[Event]) -> None:
    """Bring the records and the pins into line with these stored events."""
    writes.settle(connection, withdrawals.reached_by(connection, happened), all_of_them=True)
    pinning.settle(connection)
