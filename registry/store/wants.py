"""Counts the tasks that production lacked a schedule for, without ever making it wait.

Each process has its own counter, so merging adds up the processes' counts, and counts each once
however often it is imported. A process that is killed loses what it had not yet written.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing.util
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.errors import TunebookError
from registry.schedule import Task
from registry.store import events, lookups, writes
from registry.store.connection.database import Database
from registry.store.record import parse_target, storable
from registry.store.tables import want_counts, wants
from registry.workload import Workload
from registry.workload.sampled import SampledWorkload, defined, definition

MOST_PENDING = 10_000  # Further tasks are dropped until these are written.
PATIENCE_SECONDS = 2.0  # How long to retry a registry that is busy or unreachable
_PAUSE_SECONDS = 1.0

_Key = tuple[Task, tuple[str, ...], tuple[tuple[str, int], ...]]


class Want(NamedTuple):
    """A row of `wants`."""

    workload_hash: str
    target: str
    name: str
    definition: str
    point: str
    footprint: int
    weight: float

    def task(self, counted: float) -> Task | None:
        """None if the row is damaged."""
        facts: dict[str, Any] = {"name": self.name, "footprint": self.footprint}
        with contextlib.suppress(TunebookError, ValueError, LookupError, TypeError, RecursionError):
            workload = defined(self.definition, json.loads(self.point))
            return Task(workload, parse_target(self.target), weight=self.weight + counted, **facts)
        return None


class Count(NamedTuple):
    """A row of `want_counts`."""

    workload_hash: str
    target: str
    counter: str
    weight: float


class Wants:
    """`db.want`. A thread writes the counts, over a connection of its own."""

    def __init__(self, connect: Callable[[], contextlib.AbstractContextManager[Database]]) -> None:
        self._connect, self._warned = connect, False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """After a fork: the writing thread is gone, and the counts are the parent's to write."""
        self._process, self._pending = os.getpid(), Counter[_Key]()
        self._counter = events.new_id()
        self._met: set[_Key] = set()
        self._at_exit: multiprocessing.util.Finalize | None = None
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
                # Unlike `atexit`, this also runs in a worker, which leaves by `os._exit`.
                self._at_exit = self._at_exit or multiprocessing.util.Finalize(
                    None, self.flush, exitpriority=0
                )
                with contextlib.suppress(RuntimeError):  # Out of threads: the exit writes them.
                    self._timer.start()
        # A pool ends its workers without notice, so there a new task cannot wait for the thread.
        hurried = multiprocessing.current_process().daemon and not self._warned
        if hurried and key not in self._met and len(self._met) < MOST_PENDING:
            self._met.add(key)
            self.flush()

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
                if found := [row for each in pending.items() for row in _described(*each)]:
                    with self._connect() as database:
                        database.write(lambda connection: _add(connection, found, self._counter))
            except TunebookError as error:
                with self._lock:
                    self._pending += pending
                if not self._warned:
                    self._warned = True
                    with contextlib.suppress(UserWarning):
                        warnings.warn(f"wanted tasks are not stored: {error}", stacklevel=1)
            with self._lock:
                if self._at_exit and not self._pending:
                    self._at_exit.cancel()
                    self._at_exit = None


def stored(connection: sa.Connection) -> list[Task]:
    """The heaviest first. A damaged row is passed over."""
    keys = want_counts.c["workload_hash", "target"]
    query = sa.select(*keys, sa.func.sum(want_counts.c.weight)).group_by(*keys)
    sums = lookups.typed_rows(connection, query)
    counted = {(digest, target): weight for digest, target, weight in sums}
    found = (want.task(counted.get(want[:2], 0)) for want in _wants(connection))
    return sorted(filter(None, found), key=lambda task: -task.weight)


def rows(connection: sa.Connection) -> tuple[list[Want], list[Count]]:
    counts = lookups.typed_rows(connection, want_counts.select())
    return _wants(connection), sorted(Count(*row) for row in counts)


def merge(connection: sa.Connection, tasks: Sequence[Want], counts: Sequence[Count]) -> None:
    writes.keep_greatest(connection, wants.c.weight, (row._asdict() for row in tasks))
    writes.keep_greatest(connection, want_counts.c.weight, (row._asdict() for row in counts))


def forget(connection: sa.Connection, workload_hash: str, target: str) -> None:
    for table in (want_counts, wants):
        connection.execute(table.delete().filter_by(workload_hash=workload_hash, target=target))


def _wants(connection: sa.Connection) -> list[Want]:
    return sorted(Want(*row) for row in lookups.typed_rows(connection, wants.select()))


def _described(key: _Key, count: int) -> list[Want]:
    task, _, sizes = key
    try:
        workload: Workload = SampledWorkload(task.workload, dict(sizes)) if sizes else task.workload
    except TunebookError:
        return []
    text, point = definition(workload)
    label = ",".join(f"{name}={size}" for name, size in sizes)
    name = storable(task.name + f"[{label}]" * bool(sizes))
    facts = name, text, json.dumps(point), task.footprint, count * task.weight
    return [Want(workload.hash, str(task.target), *facts)] * bool(workload.flops or not sizes)


def _add(connection: sa.Connection, found: list[Want], counter: str) -> None:
    writes.insert(connection, wants, [x._replace(weight=0)._asdict() for x in sorted(found)])
    new = writes.upsert(connection.dialect.name, want_counts)
    more = {"weight": want_counts.c.weight + new.excluded.weight}
    statement = new.on_conflict_do_update(index_elements=list(want_counts.primary_key), set_=more)
    for want in found:
        connection.execute(statement, Count(*want[:2], counter, want.weight)._asdict())
