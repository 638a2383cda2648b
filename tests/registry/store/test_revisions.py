"""Registries of other revisions: the first release's, and those of revisions yet to come."""

import contextlib
import io
import json
import re
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from registry import dispatch, resolve
from registry.errors import RegistryError
from registry.exchange import export_records, import_records
from registry.store import Check, Registry, schema, tables, upgrade
from tests.registry.store import postgres
from tests.registry.store.support import AVX2, client, dense, fork, sql, tiled, wait

# As the first release wrote it. Its workload "m:b" has an int64 constant.
EXPORT = Path(__file__).parent / "fixtures" / "0001.jsonl"
TARGET = "cpu -mcpu=haswell -isa=avx2 -threads=2"
HEAD = schema.revisions()[-1]
LATER = """
import sqlalchemy as sa
from alembic import op
from registry.store.compatibility import shut_out_older_clients

revision, down_revision = "9000", "{head}"

def upgrade():
    {body}
"""


def alembic(location):
    config = Config(output_buffer=io.StringIO())
    config.set_main_option("script_location", str(schema.MIGRATIONS))
    config.set_main_option("sqlalchemy.url", str(location))
    return config


def revision(location):
    return sql(location, "SELECT version_num FROM alembic_version")[0][0]


def exported(db):
    export_records(db, stream := io.StringIO())
    return [json.loads(line) for line in stream.getvalue().splitlines()]


def assert_whole(db):
    for now, then in zip(exported(db), EXPORT.read_text().splitlines(), strict=True):
        assert now.items() >= json.loads(then).items()
    assert db.check() == []
    with dispatch(db):
        kinds = Counter(resolve(workload, TARGET).kind for workload in db.workloads())
    assert kinds == {"exact": 3, "manual": 2}


@pytest.fixture
def old(location):
    import_records(location, EXPORT)
    command.downgrade(alembic(location), "0001")
    return location


@pytest.fixture
def migrate_further(tmp_path_factory, monkeypatch):
    """Upgrades a registry as a later tunebook would."""

    def migrate(location, *body):
        folder = tmp_path_factory.mktemp("later") / "migrations"
        shutil.copytree(schema.MIGRATIONS, folder)
        script = LATER.format(head=HEAD, body="\n    ".join(body))
        (folder / "versions" / "9000_later.py").write_text(script)
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", folder)
            upgrade(location)

    return migrate


def test_the_first_releases_export_comes_in_whole(db):
    report = import_records(db, EXPORT)
    assert (report.added, report.problems) == (22, [])
    assert_whole(db)


def test_an_older_registry_is_read_in_place_and_upgraded_by_the_first_write(old, tmp_path):
    with Registry(old, readonly=True) as reader, Registry(old) as writer:
        reader.backup(tmp_path / "copy.db")
        with Registry(tmp_path / "copy.db") as copy:
            for db in (reader, writer, copy):
                assert_whole(db)
        assert writer.unpin(dense(), AVX2) == [] and revision(old) == "0001"
        record = writer.retime(writer.commit(tiled(2), seconds=1), seconds=2, check=Check(0.5))
        writer.pin(record)
        assert revision(old) == HEAD
        for db in (reader, writer):
            assert (db.best(dense(), AVX2).check, len(db.events("pin"))) == (Check(0.5), 1)
    if writer.path:
        assert sql(f"{old}.0001.bak", "SELECT count(*) FROM records") == [(22,)]


def test_writers_that_race_to_upgrade_leave_one_backup(old, tmp_path):
    registries = [Registry(old) for _ in range(6)]
    children = [fork(lambda db=db: db.commit(tiled(2), seconds=1)) for db in registries]
    assert list(map(wait, children)) == [0] * 6
    assert sql(old, "SELECT count(*) FROM records") == [(28,)]
    backups = [revision(path) for path in tmp_path.glob("*.bak")]
    assert backups == (["0001"] if registries[0].path else [])


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
def test_roles_keep_their_rights_across_the_upgrade(old):
    for role, rights in (("viewer", "SELECT"), ("member", "SELECT, INSERT, UPDATE, DELETE")):
        sql(old, f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.PASSWORD}'")
        sql(old, f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO {role}")
    viewer, member = (old.replace("tester", role) for role in ("viewer", "member"))
    with Registry(viewer) as reader, Registry(member) as writer:
        assert_whole(reader)
        with pytest.raises(RegistryError, match="its owner to run `tunebook db upgrade`"):
            writer.unpin("exp(f32[64])", TARGET)
        upgrade(old)
        assert_whole(reader)
        assert len(writer.unpin("exp(f32[64])", TARGET)) == len(reader.events("unpin")) == 1
    assert sql(viewer, "SELECT count(*) FROM best_records WHERE pinned") == [(1,)]


def test_a_newer_registry_that_only_adds_is_read_and_written(location, migrate_further):
    import_records(location, EXPORT)
    migrate_further(
        location,
        'op.add_column("records", sa.Column("note", sa.Text))',
        'op.add_column("pins", sa.Column("rank", sa.Integer, nullable=False, server_default="0"))',
        'op.create_table("notes", sa.Column("text", sa.Text, nullable=False))',
    )
    with Registry(location) as db:
        assert_whole(db)
        assert db.pin(db.commit(tiled(2), seconds=1)) == db.best(dense(), AVX2)
    assert upgrade(location).after == revision(location) == "9000"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('op.drop_column("runs", "seed")', "runs.seed is gone"),
        ('op.drop_table("pin_changes")', "pin_changes.record_id is gone"),
        ("shut_out_older_clients(op.execute)", "its rows have a new meaning"),
        (
            'with op.batch_alter_table("runs") as t: '
            't.add_column(sa.Column("rack", sa.Text, nullable=False))',
            "runs.rack needs a value",
        ),
    ],
)
def test_any_other_newer_registry_says_what_is_in_the_way(location, migrate_further, change, cause):
    migrate_further(location, change)
    with pytest.raises(RegistryError, match=f"{cause}: install a newer tunebook"):
        Registry(location)


def test_tables_that_keys_and_the_view_refer_to_can_be_rebuilt(tmp_path, migrate_further):
    import_records(path := tmp_path / "registry.db", EXPORT)
    best = sql(path, "SELECT * FROM best_records")
    rebuild = 'with op.batch_alter_table("{}", recreate="always") as t: t.add_column({})'
    note = 'sa.Column("remark", sa.Text)'
    migrate_further(path, *(rebuild.format(name, note) for name in tables.metadata.tables))
    assert sql(path, "SELECT * FROM best_records") == best
    with Registry(path) as db:
        assert_whole(db)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('op.execute("DELETE FROM runs")', "refer to nothing"),
        ('with op.batch_alter_table("workloads") as t: t.drop_column("spec")', "w.spec"),
    ],
)
def test_an_upgrade_that_breaks_a_key_or_the_view_is_undone(
    change, cause, tmp_path, migrate_further
):
    import_records(path := tmp_path / "registry.db", EXPORT)
    with pytest.raises(RegistryError, match=cause):
        migrate_further(path, change)
    assert (revision(path), list(tmp_path.iterdir())) == (HEAD, [path])
    with Registry(path) as db:
        assert_whole(db)


def described(location):
    with client(location) as connection:
        inspector = sa.inspect(connection)
        parts = "columns pk_constraint foreign_keys indexes unique_constraints check_constraints"
        found = [sorted(getattr(inspector, f"get_multi_{p}")().items()) for p in parts.split()]
        text = re.sub(" at 0x[0-9a-f]+", "", repr(found))
        return text, inspector.get_view_definition("best_records").split()


@pytest.mark.parametrize("start", ["base", "0001"])
def test_the_printed_sql_builds_the_same_schema(start, location, tmp_path):
    on_server = location.startswith("postgres")
    twin = postgres.server().new_database() if on_server else str(tmp_path / "twin.db")
    upgrade(twin)
    if start != "base":
        command.upgrade(alembic(location), start)
    command.upgrade(config := alembic(location), f"{start}:head", sql=True)
    script = config.output_buffer.getvalue()
    if on_server:
        import psycopg

        with psycopg.connect(location, autocommit=True) as connection:
            connection.execute(script)
    else:
        with contextlib.closing(sqlite3.connect(location)) as connection:
            connection.executescript(script)
    assert (revision(location), described(location)) == (HEAD, described(twin))
