"""Read the plans of a model that can be served."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from registry.store import calibrations, lookups
from registry.store.frontier import frontier, is_searched
from registry.store.record import MODEL, Record
from registry.store.tables import targets, tasks, workloads

ANY = sa.select(targets.c.id).join(tasks).where(targets.c.dialect == MODEL).limit(1)
OF_FAMILY = (
    sa.select(workloads.c.definition, workloads.c.name, targets.c.name)
    .select_from(lookups.TASKS)
    .where(workloads.c.family_hash == sa.bindparam("family"), workloads.c.dialect == MODEL)
    .order_by(workloads.c.id.desc(), targets.c.name)
)


def sound(
    connection: sa.Connection, task: Mapping[str, Any], ranked: sa.Select[Any] = lookups.RANKED
) -> list[Record]:
    """The timed plans that can be read and have their calibrations, fastest first."""
    found = lookups.fetch(connection, ranked, {**task, "limit": lookups.NO_LIMIT})
    present = calibrations.digests(connection)
    return [x for x in found if not x.damage() and not calibrations.is_lacking(x, present)]


def leaders(
    connection: sa.Connection, task: Mapping[str, Any], ranked: sa.Select[Any] = lookups.RANKED
) -> list[Record]:
    """What stands for a model wherever a workload has its best few records: the frontier.

    If no plan there came of a search on samples, one that did is added. It shows that there was
    nothing faster to find, and saves the next search from calibrating."""
    found = sound(connection, task, ranked)
    best = frontier(found)
    searched = [x for x in found if is_searched(x)]
    return best if any(map(is_searched, best)) else best + searched[:1]
