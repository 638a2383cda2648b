"""The table of calibrations. Each is stored once, under the digest by which plans cite it."""

from __future__ import annotations

from collections.abc import Container

import sqlalchemy as sa

from registry.errors import ScheduleError
from registry.store import writes
from registry.store.model_plan import Calibration
from registry.store.record import Record
from registry.store.tables import calibrations, records

_DIGESTS = sa.select(calibrations.c.digest)
_DATA = sa.select(calibrations.c.data).where(calibrations.c.digest == sa.bindparam("digest"))


def digests(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(_DIGESTS))


def data(connection: sa.Connection, digest: str) -> bytes | None:
    """As it is stored, which may be damaged."""
    found = connection.scalar(_DATA, {"digest": digest})
    return None if found is None else bytes(found)


def parse(stored: bytes | None, digest: str) -> Calibration:
    if stored is None:
        raise ScheduleError(f"its calibration {digest} is missing")
    return Calibration.from_bytes(stored, digest)


def add(connection: sa.Connection, digest: str, content: bytes) -> None:
    """A damaged copy is replaced, so that tuning or importing again mends it."""
    if data(connection, digest) != content:
        connection.execute(calibrations.delete().where(calibrations.c.digest == digest))
        writes.insert(connection, calibrations, [{"digest": digest, "data": content}])


def cited_by(record: Record) -> str | None:
    """A failed or unreadable plan is never served, and so cites none."""
    outline = writes.outline_of(record)
    return outline.calibration if outline and record.status == "ok" else None


def is_lacking(record: Record, present: Container[str]) -> bool:
    """Whether it cannot be built for want of its calibration. Only a lossy plan needs that."""
    cited = cited_by(record)
    return cited is not None and record.outline.is_lossy and cited not in present


def remove_uncited(connection: sa.Connection) -> int:
    if not (present := digests(connection)):
        return 0
    cited = sa.select(records.c.calibration_digest).where(records.c.status == "ok").distinct()
    uncited = present.difference(connection.scalars(cited))
    for chunk in writes.chunks(uncited):
        connection.execute(calibrations.delete().where(calibrations.c.digest.in_(chunk)))
    return len(uncited)
