"""A registry behind PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from registry.errors import RegistryError
from registry.store import Registry
from tests.registry.store import postgres
from tests.registry.store.support import AVX2, client, dense, sql, tiled


@pytest.fixture
def urls():
    direct = postgres.server().new_database()
    with postgres.pooler(direct) as pooled:
        yield direct, pooled


def test_more_clients_than_sessions_work_and_leave_nothing_in_them(urls, tmp_path):
    direct, pooled = urls

    def work(rows):
        with Registry(pooled) as db:
            for seconds in range(12, 0, -1):  # Often enough for a driver to prepare statements.
                record = db.commit(tiled(2, dense(rows)), seconds=seconds)
                assert db.best(dense(rows), AVX2) == record
            db.pin(record)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, (5, 6, 7, 8)))
    assert sql(direct, "SELECT seconds, pinned FROM best_records") == [(1, True)] * 4
    with Registry(pooled) as db:
        assert (db.prune(1).removed, db.check()) == (44, [])
        db.backup(tmp_path / "copy.db")
    assert sql(tmp_path / "copy.db", "SELECT count(*) FROM records") == [(4,)]
    left = "SELECT current_setting('lock_timeout'), count(*) FROM pg_prepared_statements"
    with client(pooled) as one, client(pooled) as other:
        assert [tuple(c.exec_driver_sql(left).one()) for c in (one, other)] == [("0", 0)] * 2


def test_a_lock_is_waited_for_only_within_the_bound(urls):
    direct, pooled = urls
    with Registry(pooled, retry_seconds=0.1) as db:
        with client(direct) as holder:
            holder.exec_driver_sql("LOCK records")
            for attempt in (lambda: db.commit(tiled(2), seconds=1), lambda: list(db.find())):
                with pytest.raises(RegistryError, match=r"lock.*gave up"):
                    attempt()
        assert [db.commit(tiled(2), seconds=1)] == db.records()
