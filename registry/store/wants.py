"""Counts the tasks that production lacked a schedule for, without ever making it wait."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from registry.errors import TunebookError
from registry.schedule import Task
from registry.store import lookups
from registry.store.connection.database import Database
from registry.store.record import parse_target, storable
from registry.store.tables import wants
from registry.workload import Workload
from registry.workload.sampled import SampledWorkload, defined, definition

MOST_PENDING = 10_000  # Further tasks are dropped until these are written.
PATIENCE_SECONDS = 2.0  # With a registry that is busy or away
_PAUSE_SECONDS = 1.0

_Want = tuple[Task, tuple[str, ...], tuple[tuple[str, int], ...]]


class Wants:
    """`db.want`. A thread writes the counts, over a connection of its own."""

    def __init__(self, connect: Callable[[], contextlib.AbstractContextManager[Database]]) -> None:
        self._connect, self._warned = connect, False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """A forked child has neither its parent's thread nor any claim to its counts."""
        self._process, self._pending = os.getpid(), Counter[_Want]()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None

    def __call__(self, what: Any) -> None:
        """Count a task, a workload or a spec, or all that a dispatch block lacked."""
        if hasattr(what, "untuned"):
            for task, sizes in what.lacking():
                self.tally(task, sizes)
        else:
            self.tally(Task.of(what), {})

    def tally(self, task: Task, sizes: Mapping[str, int]) -> None:
        """`sizes` are those of a dynamic task."""
        if self._process != os.getpid():
            self._start_afresh()
        if not sizes.keys() >= set(task.workload.dims):
            return
        with self._lock:
            key = task, task.workload.dims, tuple(sizes.items())
            if key in self._pending or len(self._pending) < MOST_PENDING:
                self._pending[key] += 1
            if self._timer is None:
                self._timer = threading.Timer(_PAUSE_SECONDS, self.flush)
                self._timer.daemon = True
                atexit.register(self.flush)
                with contextlib.suppress(RuntimeError):  # Out of threads: the exit writes them.
                    self._timer.start()

    def flush(self) -> None:
        """What cannot be written is kept for the next time."""
        if self._process != os.getpid():
            return
        with self._writing:
            with self._lock:
                pending, self._pending = self._pending, Counter()
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            try:
                if rows := [row for each in pending.items() for row in _rows(*each)]:
                    with self._connect() as database:
                        database.write(lambda connection: _add(connection, rows))
            except TunebookError as error:
                with self._lock:
                    self._pending += pending
                if not self._warned:
                    self._warned = True
                    with contextlib.suppress(UserWarning):
                        warnings.warn(f"wanted tasks are not stored: {error}", stacklevel=1)
            with self._lock:
                if self._timer is None:
                    atexit.unregister(self.flush)


def stored(connection: sa.Connection) -> list[Task]:
    """The heaviest first. A damaged row is passed over."""
    found = []
    query = wants.select().order_by(wants.c.weight.desc(), wants.c.workload_hash)
    for row in lookups.typed_rows(connection, query):
        with contextlib.suppress(TunebookError, ValueError, LookupError, TypeError):
            workload = defined(row.definition, json.loads(row.point))
            facts = {"name": row.name, "weight": row.weight, "footprint": row.footprint}
            found.append(Task(workload, parse_target(row.target), **facts))
    return found


def _rows(want: _Want, count: int) -> list[dict[str, Any]]:
    task, _, sizes = want
    try:
        workload: Workload = SampledWorkload(task.workload, dict(sizes)) if sizes else task.workload
    except TunebookError:
        return []
    text, point = definition(workload)
    label = ",".join(f"{name}={size}" for name, size in sizes)
    row = {"workload_hash": workload.hash, "target": str(task.target), "definition": text}
    row |= {"name": storable(task.name + f"[{label}]" * bool(sizes)), "point": json.dumps(point)}
    return [{**row, "footprint": task.footprint, "weight": count * task.weight}] * bool(
        workload.flops or not sizes
    )


def _add(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    is_postgres = connection.dialect.name == "postgresql"
    new: Any = (postgresql if is_postgres else sqlite).insert(wants)
    more = {"weight": wants.c.weight + new.excluded.weight}
    statement = new.on_conflict_do_update(index_elements=list(wants.primary_key), set_=more)
    for row in sorted(rows, key=lambda row: (row["workload_hash"], row["target"])):
        connection.execute(statement, row)
