"""Crowds, kills, locks, full disks and restarts lose no acknowledged record."""

import os
import resource
import signal
import threading

import pytest
import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import Registry, writes
from registry.store.connection import database
from tests.registry.store import postgres
from tests.registry.store.support import AVX2, client, dense, fork, sql, tiled, wait


def stored_ids(location):
    return {row[0] for row in sql(location, "SELECT id FROM records")}


@pytest.mark.sampled
def test_32_processes_create_one_registry_and_one_dies_in_mid_write(location, tmp_path, long):
    Registry(":memory:").close()  # Loads Alembic once, for all the children.
    schedule, commits = tiled(2), 200 if long else 12
    gate, opener = os.pipe()

    def die_before_committing(connection, rows, append=writes.append):
        append(connection, rows)
        os.kill(os.getpid(), signal.SIGKILL)

    def writer(number):
        os.close(opener)
        os.read(gate, 1)
        with Registry(location) as db, open(tmp_path / f"acks{number}", "w", 1) as acks:
            for n in range(commits):
                if (number, n) == (0, commits // 2):
                    writes.append = die_before_committing
                print(db.commit(schedule, seconds=n + 1).id, file=acks)

    children = [fork(lambda number=number: writer(number)) for number in range(32)]
    os.close(opener)
    os.close(gate)
    assert list(map(wait, children)) == [-signal.SIGKILL] + [0] * 31
    acknowledged = {line for path in tmp_path.glob("acks*") for line in path.read_text().split()}
    assert len(acknowledged) == 31 * commits + commits // 2
    assert stored_ids(location) == acknowledged
    assert sql(location, "SELECT count(*) FROM workloads") == [(1,)]


def _take_write_lock(connection):
    on_sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql("BEGIN IMMEDIATE" if on_sqlite else "LOCK records IN EXCLUSIVE MODE")


def test_a_held_write_lock_stops_no_reader_and_a_writer_only_within_its_bound(db, location):
    record = db.commit(tiled(2), seconds=2)
    with client(location) as holder:
        _take_write_lock(holder)
        for readonly in (True, False):
            with Registry(location, readonly=readonly, retry_seconds=0.1) as other:
                assert other.best(dense(), AVX2) == record
        impatient = Registry(location, retry_seconds=0.1)
        with pytest.raises(RegistryError, match=r"lock.*gave up after 0.1 s"):
            impatient.commit(tiled(3), seconds=3)
        patient = threading.Thread(target=lambda: db.commit(tiled(4), seconds=1))
        patient.start()
        patient.join(0.3)
        assert patient.is_alive()
    patient.join()
    assert [r.seconds for r in impatient.records()] == [1, 2]


def test_work_whose_acknowledgement_is_lost_is_stored_once(db, monkeypatch):
    commit, calls = sa.Connection.commit, []

    def commit_and_lose_the_answer(connection):
        commit(connection)
        calls.append(connection)
        if len(calls) % 2:
            raise sa.exc.OperationalError("COMMIT", None, OSError("connection lost"))

    monkeypatch.setattr(sa.Connection, "commit", commit_and_lose_the_answer)
    monkeypatch.setattr(db._database.backend, "transient", lambda error: True)
    first = db.commit(tiled(2), seconds=1)
    second = db.retime(first, seconds=2)
    assert len(calls) == 4
    assert list(db.find(retired=True)) == [first, second]


@pytest.mark.parametrize("address", [":memory:", "file.db"])
def test_ctrl_c_in_a_write_loses_only_that_write(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db = Registry(address)
    kept = db.commit(tiled(2), seconds=2)

    def interrupt(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO records"):
            raise KeyboardInterrupt

    sa.event.listen(sa.Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            db.commit(tiled(3), seconds=1)
    finally:
        sa.event.remove(sa.Engine, "after_cursor_execute", interrupt)
    assert [kept, db.commit(tiled(4), seconds=3)] == db.records()


def _fill(db):
    """Commit until there is no room, and return the ids that were acknowledged."""
    acknowledged, batch = set(), [(tiled(2), 1.0)] * 200
    with pytest.raises(RegistryError, match="cannot write to the registry"):
        for _ in range(500):
            acknowledged |= {record.id for record in db.commit_many(batch)}
    assert acknowledged
    return acknowledged


def test_a_full_disk_under_sqlite(tmp_path):
    path = tmp_path / "registry.db"

    def run_out_of_room():
        db = Registry(path)
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard))
        acknowledged = _fill(db)
        assert db.best(dense(), AVX2).id in acknowledged
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        acknowledged.add(db.commit(tiled(2), seconds=1).id)
        (tmp_path / "acks").write_text(" ".join(acknowledged))

    assert wait(fork(run_out_of_room)) == 0
    assert stored_ids(path) == set((tmp_path / "acks").read_text().split())
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_full_disk_under_postgres():
    server = postgres.Server()  # Its own, so that no other test's table is past the limit.
    url = server.new_database()
    server.crash()
    server.start(largest_file=1 << 20)
    with Registry(url) as db:
        acknowledged = _fill(db)
        server.crash()
        server.start()
        acknowledged.add(db.commit(tiled(2), seconds=1).id)
    assert stored_ids(url) == acknowledged
    server.crash()


def test_a_postgres_restart_in_mid_run():
    server = postgres.server()
    url = server.new_database()

    def restart():
        server.crash()
        server.start()

    restarter = threading.Thread(target=restart)
    with Registry(url) as db:
        acknowledged = {db.commit(tiled(2), seconds=1).id}
        restarter.start()
        while restarter.is_alive():
            acknowledged.add(db.commit(tiled(2), seconds=1).id)
        acknowledged.add(db.commit(tiled(2), seconds=1).id)
    assert stored_ids(url) == acknowledged


def test_no_message_shows_a_password(monkeypatch):
    monkeypatch.setattr(database, "FIRST_CONTACT_SECONDS", 0.05)
    server = postgres.server()
    url, secret = server.new_database(), postgres.PASSWORD
    with Registry(url) as db:
        assert repr(db) == f"Registry({url.replace(secret, '***')!r})"
    host = f"127.0.0.1:{server.port}"
    failures = {
        url.replace(secret, secret + "x"): "authentication failed",
        url + "_absent": "does not exist",
        url.replace(str(server.port), str(postgres.free_port())): "gave up after",
        f"postgresql://tester@{host}/absent?password={secret}": "does not exist",
        f"postgresql://tester:a@{secret}@{host}/x": "%40",
        f"postgresql:/tester:{secret}@{host}/x": "cannot read the URL",
        f"postgresql://tester:{secret}@127.0.0.1:port/x": "cannot read the URL",
        f"host=127.0.0.1 password={secret}": "cannot read the URL",
        f"mysql://tester:{secret}@{host}/x": "SQLite or PostgreSQL",
    }
    for address, cause in failures.items():
        with pytest.raises(RegistryError, match=cause) as caught:
            Registry(address)
        assert secret not in str(caught.value)
        assert caught.value.__context__ is None or caught.value.__suppress_context__
