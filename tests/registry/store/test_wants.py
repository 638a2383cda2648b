"""Counts of wanted tasks outlive a worker, and travel between registries."""

import json
import multiprocessing

import pytest

from registry import Registry, Task
from registry.exchange import export_records, import_records
from tests.registry.store.support import AVX2, dense, tiled

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def weights(db):
    return {task.workload: task.weight for task in db.wanted()}


@pytest.fixture
def no_thread(monkeypatch):
    monkeypatch.setattr("registry.store.wants._PAUSE_SECONDS", 3600)


def test_a_worker_writes_its_own_counts_as_it_leaves(db, no_thread):
    task = Task(dense(), AVX2)
    db.want(task)
    workers = [FORK.Process(target=lambda: [db.want(task) for _ in range(3)]) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert weights(db) == {dense(): 7}


def want(location, rows):
    Registry(location).want(Task(dense(rows), AVX2))


def test_a_pool_that_kills_its_workers_loses_no_task(db, location, no_thread):
    with FORK.Pool(2) as pool:
        pool.starmap(want, [(location, rows) for rows in (3, 4, 5)])
        assert weights(db) == {dense(rows): 1 for rows in (3, 4, 5)}


def test_counts_add_up_once_in_any_order_of_merging(db, tmp_path):
    task, early = Task(dense(), AVX2), tmp_path / "early.jsonl"
    db.want(Task(dense(), AVX2, weight=10))
    export_records(db, early)
    db.backup(tmp_path / "copy.db")
    db.want(task)
    with Registry(tmp_path / "copy.db") as copy:
        copy.want(Task(dense(), AVX2, weight=100))
        copy.want(Task(dense(7), AVX2))
        for into, source in ((db, copy), (db, early), (copy, db), (db, copy), (copy, early)):
            assert import_records(into, source).problems == []
        assert weights(db) == weights(copy) == {dense(): 111, dense(7): 1}
    db.commit(tiled(2), seconds=1)
    db.prune(1)
    assert [{row.workload_hash for row in rows} for rows in db.want_counts()] == [
        {dense(7).hash}
    ] * 2


@pytest.mark.parametrize(
    ("field", "value"),
    [("workload_hash", "0" * 32), ("weight", -1), ("definition", "{"), ("point", "x")],
)
def test_a_damaged_want_is_reported_and_costs_no_record(field, value, tmp_path):
    with Registry(":memory:") as source, Registry(":memory:") as db:
        source.commit(tiled(2), seconds=1)
        source.want(Task(dense(7), AVX2))
        export_records(source, path := tmp_path / "all.jsonl")
        *lines, end = map(json.loads, path.read_text().splitlines())
        end["wants"][0][field] = value
        path.write_text("\n".join(map(json.dumps, [*lines, end])))
        report = import_records(db, path)
        assert (report.added, report.skipped, db.wanted()) == (1, 1, [])
