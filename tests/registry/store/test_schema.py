"""Creating and upgrading: the revisions, their stored fixtures, and files that are not ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from registry.errors import RegistryError
from registry.store import Registry, schema, tables, upgrade
from registry.store.rehash import rehash
from tests.registry.store.support import AVX2, AVX512, ROOT, client, dense, sql, tiled

FIXTURES = Path(__file__).parent / "fixtures"
HEAD = schema.revisions()[-1]
LATER = f'''
import sqlalchemy as sa
from alembic import op

from registry.store.rehash import rehash

revision, down_revision = "9000", "{HEAD}"

def upgrade():
    op.add_column("runs", sa.Column("remark", sa.Text))
    rehash(op.get_bind())
'''


@pytest.fixture
def release_later_revision(tmp_path_factory, monkeypatch):
    def release():
        folder = tmp_path_factory.mktemp("later") / "migrations"
        shutil.copytree(schema.MIGRATIONS, folder)
        (folder / "versions" / "9000_later.py").write_text(LATER)
        monkeypatch.setattr(schema, "MIGRATIONS", folder)

    return release


def test_the_tables_are_what_the_revisions_make(db, location):
    with client(location) as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_file_names_list_the_revisions_in_alembics_order():
    scripts = ScriptDirectory(str(schema.MIGRATIONS)).walk_revisions()
    assert [script.revision for script in scripts][::-1] == schema.revisions()


@pytest.mark.parametrize("revision", schema.revisions())
def test_the_stored_file_of_each_revision_upgrades_and_serves(revision, tmp_path):
    """Also fails if the canonical form or the trace format changes without a revision."""
    path = shutil.copy(FIXTURES / f"{revision}.db", tmp_path)
    assert upgrade(path).after == HEAD
    with Registry(path) as db:
        assert db.check() == []
        best = db.best("dense(f32[64,32], const.f32[16,32])", AVX2)
        assert (best.seconds, best.pinned, best.workload_name) == (3e-6, True, "ffn")
        assert [loop.extent for loop in best.schedule.anchor.loops] == [16, 2, 32, 4, 8]
        conv = "relu(conv2d(f32[1,3,8,8], const.f32[4,3,3,3], padding=1))"
        assert db.best(conv, AVX512).seconds == 1e-5
        assert db.failures() == [("timeout", "no answer in 10 s", 1)]
        assert [r.seconds for r in db.find(dialect="auto_scheduler")] == [0.25]


@pytest.mark.sampled
def test_the_alembic_command_works_from_the_checkout(location):
    def alembic(*arguments):
        command = [sys.executable, "-m", "alembic", *arguments]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "TUNEBOOK_DB": location}, check=True)

    alembic("upgrade", "head")
    with Registry(location, create=False) as db:
        db.commit(tiled(2), seconds=1)
    alembic("downgrade", "base")
    with Registry(location) as db:
        assert db.records() == []


def test_an_older_registry_asks_for_the_upgrade_which_backs_up_and_rehashes(
    location, release_later_revision, monkeypatch
):
    with Registry(location) as db:
        record = db.commit(tiled(2), seconds=1)
    sql(location, "UPDATE workloads SET hash = 'old', family_hash = 'older'")
    release_later_revision()
    with pytest.raises(RegistryError, match="run `tunebook db upgrade"):
        Registry(location)
    result = upgrade(location)
    assert (result.before, result.after) == (HEAD, "9000")
    assert upgrade(location) == schema.Upgrade("9000", "9000")
    with Registry(location) as db:
        assert db.best(dense(), AVX2) == record
        assert len(db.relatives(dense(7))) == 1
    if db.path:
        assert sql(result.backup, "SELECT hash FROM workloads") == [("old",)]
    monkeypatch.undo()
    for attempt in (Registry, upgrade):
        with pytest.raises(RegistryError, match="install a newer tunebook"):
            attempt(location)


def test_a_failed_upgrade_changes_nothing(location, release_later_revision):
    with Registry(location) as db:
        db.commit(tiled(2), seconds=1)
    sql(location, "UPDATE workloads SET definition = '{'")
    release_later_revision()
    with pytest.raises(RegistryError, match="is damaged"):
        upgrade(location)
    assert sql(location, "SELECT version_num FROM alembic_version") == [(HEAD,)]
    with pytest.raises(Exception, match="remark"):
        sql(location, "SELECT remark FROM runs")


def test_an_older_deployed_file_is_read_through_a_copy(tmp_path, release_later_revision):
    path = tmp_path / "deployed.db"
    with Registry(path) as db:
        record = db.commit(tiled(2), seconds=1)
    sql(path, "UPDATE workloads SET hash = 'old'")
    before = path.read_bytes()
    release_later_revision()
    with Registry(path, readonly=True) as db:
        assert db.best(dense(), AVX2) == record
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_rehashing_merges_workloads_that_become_equal(db, location):
    kept = db.pin(db.commit(tiled(2, dense(7)), seconds=3))
    moved = db.pin(db.commit(tiled(4, dense(9)), seconds=1))
    elsewhere = db.pin(db.commit(tiled(4, dense(9), AVX512), seconds=1))
    with client(location) as connection:
        rehash(connection, lambda definition: dense(9))
    assert db.workloads() == [dense(9)]
    assert [r.id for r in db.records(dense(9), AVX2)] == [kept.id, moved.id]
    assert db.pinned(dense(9), AVX512).id == elsewhere.id
    assert db.check() == []


@pytest.mark.parametrize("content", [b"x", b'{"i": 1}\n' * 200, None, "alembic"])
def test_a_file_that_is_not_a_registry_is_left_untouched(content, tmp_path):
    path = tmp_path / "precious"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        sql(path, "CREATE TABLE songs AS SELECT 'la' AS title")
    if content == "alembic":
        sql(path, f"CREATE TABLE alembic_version AS SELECT '{HEAD}' AS version_num")
    before = path.read_bytes()
    for attempt in (Registry, upgrade, lambda path: Registry(path, readonly=True)):
        with pytest.raises(RegistryError, match="not a tunebook registry"):
            attempt(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_another_programs_table_of_the_same_name_is_left_untouched(location):
    sql(location, "CREATE TABLE records (song TEXT)")
    with pytest.raises(RegistryError, match="not a tunebook registry"):
        Registry(location)
