"""SQLite files where users keep them: read-only, on a network, or under awkward names."""

import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import Registry
from registry.store.connection import sqlite
from tests.registry.store.support import AVX2, ROOT, dense, fork, sql, tiled, wait


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "registry.db"
    with Registry(path) as db:
        db.commit(tiled(2), seconds=5)
    return path


def test_a_reader_changes_nothing_and_leaves_no_files(path):
    before = path.read_bytes()
    with Registry(path, readonly=True) as reader:
        assert reader.best(dense(), AVX2).seconds == 5
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_a_reader_without_locks_notices_writers_that_come_and_go(path):
    os.utime(path, (1, 1))  # Long at rest, so that the connection is kept.
    with Registry(path, readonly=True) as reader:
        assert reader.best(dense(), AVX2).seconds == 5
        for seconds in (4, 3, 2):
            with Registry(path) as writer:
                writer.commit(tiled(2), seconds=seconds)
            assert reader.best(dense(), AVX2).seconds == seconds
        with Registry(path) as writer:
            writer.commit(tiled(2), seconds=1)
            assert reader.best(dense(), AVX2).seconds == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("writer_stays", [False, True])
def test_a_read_only_file_in_a_read_only_folder(writer_stays):
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder, "r.db")) as db:
        record = db.commit(tiled(2), seconds=1)
        assert db.best(dense(), AVX2) == record
        if writer_stays:
            script = "import sqlite3,sys; c=sqlite3.connect(sys.argv[1]); "
            script += "c.execute('BEGIN IMMEDIATE'); print(flush=True); input()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            writer = subprocess.Popen([sys.executable, "-c", script, db.path], **pipes)
            writer.stdout.readline()
        db.close()
        for file in Path(folder).iterdir():
            file.chmod(0o444)
        os.chmod(folder, 0o555)

        def read():
            if os.geteuid() == 0:  # Root may write anywhere.
                os.setuid(pwd.getpwnam("nobody").pw_uid)
            for readonly in (True, False):
                with Registry(db.path, readonly=readonly) as deployed:
                    assert deployed.best(dense(), AVX2) == record
                    way_out = "readonly=True" if readonly else "permission"
                    with pytest.raises(RegistryError, match=f"read-only: .*{way_out}"):
                        deployed.commit(tiled(2), seconds=1)
                    with pytest.raises(RegistryError, match=r"cannot write .*b\.db: Permission"):
                        deployed.backup(Path(folder, "b.db"))
            with pytest.raises(RegistryError, match=r"cannot create .* is not writable"):
                Registry(Path(folder, "new.db"))

        status = wait(fork(read))
        os.chmod(folder, 0o755)
        if writer_stays:
            writer.communicate(b"\n")
        assert status == 0


def test_the_innermost_mount_says_whether_a_path_is_on_a_network(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        "/dev/sda1 / ext4 rw 0 0\nserver:/x /home/my\\040team nfs4 rw 0 0\n"
        "tmpfs /home/my\\040team/scratch tmpfs rw 0 0\nuser@host: /far fuse.sshfs rw 0 0\n"
    )
    paths = ["/home/my team/a.db", "/far/a.db", "/home/my team/scratch/a.db", "/farm/a.db"]
    assert [sqlite.on_network(Path(p), mounts) for p in paths] == [True, True, False, False]


def test_on_a_network_the_rollback_journal_replaces_wal(path, monkeypatch):
    monkeypatch.setattr(sqlite, "on_network", lambda path: True)
    with Registry(path) as db:
        record = db.commit(tiled(4), seconds=1)
        with Registry(path, readonly=True) as reader:
            assert reader.best(dense(), AVX2) == record
            assert db.commit(tiled(4), seconds=0.5) == reader.best(dense(), AVX2)
        assert list(path.parent.iterdir()) == [path]
    assert sql(path, "PRAGMA journal_mode") == [("delete",)]


def test_awkward_paths_and_urls_name_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "new földer/a #1?%41.db"
    with Registry(name) as db:
        monkeypatch.chdir(ROOT)
        record = db.commit(tiled(2), seconds=1)
    (tmp_path / "link.db").symlink_to(name)
    url = f"sqlite:///{tmp_path}/link.db"
    for address in (tmp_path / name, url, sa.make_url(url)):
        with Registry(address, readonly=True) as db:
            assert db.records() == [record]
    for address in ("", None, tmp_path, tmp_path / name / "below.db", "sqlite:///a.db?mode=ro"):
        with pytest.raises(RegistryError):
            Registry(address)


def test_check_finds_a_damaged_page(path):
    [(page, size)] = sql(
        path, "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name='records'"
    )
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    with Registry(path, readonly=True) as db:
        assert db.check()
        with pytest.raises(RegistryError, match="restore a backup"):
            db.records()


def test_an_unclosed_registry_is_one_file_after_exit_and_opening_loads_no_alembic(path):
    script = (
        "import sys; from tests.registry.store.support import Registry, tiled\n"
        "db = Registry(sys.argv[1]); db.cycle = db; db.commit(tiled(2), seconds=1)\n"
        "assert 'alembic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, check=True)
    assert list(path.parent.iterdir()) == [path]
    assert sql(path, "SELECT count(*) FROM records") == [(2,)]


def test_lookups_neither_scan_nor_sort_the_records(path):
    plans = []

    def explain(connection, cursor, statement, parameters, *_):
        rows = cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
        plans.extend(row[3] for row in rows)

    with Registry(path) as db:
        sa.event.listen(db._database._connection, "before_cursor_execute", explain)
        db.pinned(dense(), AVX2)
        db.records(dense(), AVX2, limit=4)
        db.relatives(dense())
        db.recent(AVX2, "1", 4)
    assert any("ix_records_rank" in step for step in plans)
    assert [step for step in plans if "SCAN" in step or "TEMP B-TREE" in step] == []


def test_looking_at_an_open_registry_keeps_its_locks(path):
    visit = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
    visit += "c.execute('SELECT * FROM runs').fetchall(); c.close()"
    with Registry(path, readonly=True) as reader, Registry(path) as db:
        db.commit(tiled(2), seconds=1)
        assert sqlite.is_database(path)
        reader.close()
        # Had this process lost its locks, the visitor would think itself last, and delete the log.
        subprocess.run([sys.executable, "-c", visit, path], check=True)
        assert Path(f"{path}-wal").exists()


@pytest.mark.parametrize(
    "address", ["sqlite:a.db", "sqlite:/a.db", "postgresql+psycopg:team", "host=here dbname=team"]
)
def test_a_mistyped_url_does_not_become_a_file(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RegistryError, match=r"write .*://"):
        Registry(address)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("lines", [1, 100])
def test_an_export_taken_for_a_registry_is_to_be_imported(lines, tmp_path):
    (tmp_path / "deploy.jsonl").write_text('{"format":"tunebook","version":1}\n' * lines)
    with pytest.raises(RegistryError, match="import it into a registry"):
        Registry(tmp_path / "deploy.jsonl", readonly=True)
