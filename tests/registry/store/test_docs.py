"""The examples and the list of columns in docs/registry.md are true."""

import re

import pytest

from registry.store import Registry, Trial, tables
from tests.registry.store.support import AVX2, AVX512, ROOT, client, dense, sql, tiled

PAGE = (ROOT / "docs" / "registry.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("python")), {})
    with Registry("deploy.db", readonly=True) as deployed:
        assert [record.seconds for record in deployed.records()] == [2.5e-6]


def test_the_sql_examples_give_the_right_rows(db, location):
    ffn, run = dense(name="ffn"), db.start_run(AVX2, compiler="1")
    trials = [Trial(tiled(2, ffn), 1.0), Trial(tiled(3), 2.0), Trial(tiled(4), status="crash")]
    _, slow, _ = db.commit_trials(run, trials)
    db.pin(db.retime(slow, seconds=4.0))
    lucky, _ = db.commit_many((tiled(n, target=AVX512), n / 4) for n in (1, 2))
    db.retime(lucky, seconds=9.0)
    best, trials, beaten = (sql(location, statement) for statement in blocks("sql"))
    assert best == [
        ("ffn", AVX2, pytest.approx(ffn.flops / 4e9)),
        ("ffn", AVX512, pytest.approx(ffn.flops / 0.5e9)),
    ]
    assert (trials, beaten) == ([("ffn", 3, 1)], [("ffn", 4.0, 1.0)])


def test_every_column_is_documented(db, location):
    for name in (*tables.metadata.tables, "best_records"):
        with client(location) as connection:
            columns = set(connection.exec_driver_sql(f"SELECT * FROM {name}").keys())
        [row] = [line for line in PAGE.splitlines() if line.startswith(f"| `{name}`")]
        assert set(re.findall(r"`(\w+)`", row.split("|")[3])) == columns
