"""The examples in docs/registry.md, and the list of columns in the reference, are true."""

import re

import pytest

from registry.errors import RegistryError
from registry.store import Registry, Trial, tables
from tests.registry.store import postgres
from tests.registry.store.support import AVX2, AVX512, ROOT, client, dense, search, sql, tiled

PAGE = (ROOT / "docs" / "registry.md").read_text()
FORMATS = (ROOT / "docs" / "reference" / "formats.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("python")), {})
    with Registry("deploy.db", readonly=True) as deployed:
        assert [record.seconds for record in deployed.records()] == [2.5e-6]


def test_the_sql_example_gives_the_right_rows(db, location):
    ffn, run = dense(name="ffn"), db.start_run(AVX2, compiler="1")
    trials = [Trial(tiled(2, ffn), 1.0), Trial(tiled(3), 2.0), Trial(tiled(4), status="crash")]
    _, slow, _ = db.commit_trials(run, trials)
    db.pin(db.retime(slow, seconds=4.0))
    lucky, _ = db.commit_many((tiled(n, target=AVX512), n / 4) for n in (1, 2))
    db.retime(lucky, seconds=9.0)
    search(db)
    (best,) = (sql(location, statement) for statement in blocks("sql"))
    assert best == [
        ("ffn", AVX2, pytest.approx(ffn.flops / 4e9)),
        ("ffn", AVX512, pytest.approx(ffn.flops / 0.5e9)),
    ]


def test_every_column_is_documented(db, location):
    for name in (*tables.metadata.tables, "best_records"):
        with client(location) as connection:
            columns = set(connection.exec_driver_sql(f"SELECT * FROM {name}").keys())
        [row] = [line for line in FORMATS.splitlines() if line.startswith(f"| `{name}`")]
        assert set(re.findall(r"`(\w+)`", row.split("|")[3])) == columns


def test_the_grants_admit_a_reader_and_a_writer():
    owner = postgres.server().new_database()
    Registry(owner).close()
    reader, writer = (owner.replace("tester", role) for role in ("reader", "writer"))
    for role in ("reader", "writer"):
        sql(owner, f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.PASSWORD}'")
    with pytest.raises(RegistryError, match=r"permission denied.*GRANT"):
        Registry(reader)
    sql(owner, *blocks("pgsql"))
    with Registry(writer) as db:
        _, slow, _ = db.commit_many((tiled(n), n) for n in (1, 2, 3))
        pinned = db.pin(db.retime(slow, seconds=4))
        assert db.prune(1).removed == 2
    with Registry(reader) as db:
        assert db.best(dense(), AVX2) == pinned
        with pytest.raises(RegistryError, match="GRANT"):
            db.unpin(pinned)


def test_a_schema_of_its_own_keeps_the_registry_apart_from_another_alembic_user():
    url = postgres.server().new_database()
    sql(url, "CREATE TABLE alembic_version AS SELECT 'abc' AS version_num; CREATE SCHEMA kernels")
    with pytest.raises(RegistryError, match="another program's tables"):
        Registry(url)
    [ending] = re.findall(r"`(\?options=.*)SCHEMA`", PAGE)
    with Registry(f"{url}{ending}kernels") as db:
        db.commit(tiled(2), seconds=1)
        assert db.check() == []
    assert sql(url, "SELECT seconds FROM kernels.best_records") == [(1,)]
