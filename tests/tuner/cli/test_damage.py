"""Whatever is damaged in a SQLite file, every method and command answers or gives our own error."""

import contextlib
import io
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from registry import Registry, dispatch, resolve
from registry.errors import TunebookError
from registry.exchange import export_records, import_records
from registry.store import Check, Trial, tables, upgrade
from tests.registry.store.support import AVX2, AVX2_ALONE, ROOT, dense, tiled
from tuner.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::registry.store.DamagedRecordWarning")

FIXTURES = ROOT / "tests" / "registry" / "store" / "fixtures"
SPEC = dense().spec
COMMANDS = [
    ["list", "--top", "2"],
    ["list", "--history"],
    ["list", "--history", "--json"],
    ["list", "--failures"],
    ["list", "--runs"],
    ["show", SPEC, "--target", AVX2],
    ["explain", SPEC, dense(9).spec, "exp(f32[3])", "--target", AVX2],
    ["report", "-o", "-"],
    ["export", "--best", "-o", "-"],
    ["db", "check"],
    ["unpin", SPEC],
    ["pin", SPEC, "--target", AVX2],
    ["prune", "--keep", "1"],
]


@pytest.fixture
def sound(tmp_path, monkeypatch):
    """A file with a row of every kind. It is the same in each run, but for its ids and times."""
    monkeypatch.chdir(tmp_path)
    with Registry(shutil.copy(FIXTURES / "0002.db", "source.db")) as db:
        run = db.start_run(AVX2_ALONE, compiler="1", seed=1)
        trial = Trial(tiled(2, target=AVX2_ALONE), 1.0, check=Check(0.5))
        db.pin(db.retime(*db.commit_trials(run, [trial]), seconds=2.0))
        db.backup("sound.db")
    return Path("sound.db").read_bytes()


def _calls(db):
    def served():
        with dispatch(db):
            return resolve(dense(), AVX2).explain()

    return [
        served,
        db.workloads,
        db.targets,
        db.records,
        db.pin_changes,
        lambda: db.history(SPEC, AVX2),
        lambda: db.recent(AVX2_ALONE, "1", 5),
        lambda: db.trial_count(SPEC, AVX2_ALONE, "1", Check()),
        lambda: db.relatives(SPEC),
        lambda: db.backup("copy.db"),
        lambda: export_records(db, io.StringIO()),
        lambda: export_records(db, io.StringIO(), format="auto_scheduler"),
        lambda: import_records(db, "sound.db"),
        lambda: import_records("source.db", db),
        lambda: db.commit(tiled(8), seconds=1),
        lambda: db.commit_manual(SPEC, lambda task, sch: True, AVX2),
        lambda: [db.retime(r, seconds=1) for r in db.records(SPEC, AVX2, limit=1)],
        lambda: [db.demote(r, status="wrong", error="") for r in db.records(SPEC, AVX2_ALONE)],
        lambda: db.best(SPEC, AVX2),
    ]


def exercise(path):
    """The exit statuses of the commands. Any error that is not ours escapes."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        before = Path(path).read_bytes()
        statuses = [main([*command, "--db", path]) for command in COMMANDS]
    Path(path).write_bytes(before)
    with contextlib.suppress(TunebookError), Registry(path) as db:
        for call in _calls(db):
            with contextlib.suppress(TunebookError):
                call()
    with contextlib.suppress(TunebookError):
        upgrade(path)
    for name in set(os.listdir()) - {"source.db", "sound.db"}:
        os.unlink(name)
    assert set(statuses) <= {0, 1}
    return statuses


def test_flipped_bits(sound, long):
    Path("damaged.db").write_bytes(sound)
    assert not any(exercise("damaged.db"))
    rng = random.Random(0)
    for _ in range(1000 if long else 4):
        data = bytearray(rng.choice([sound, sound, (FIXTURES / "0001.db").read_bytes()]))
        used = [place for place, byte in enumerate(data) if byte]
        for place in rng.sample(used, 3):
            data[place] ^= 1 << rng.randrange(8)
        Path("damaged.db").write_bytes(data)
        exercise("damaged.db")


def test_values_of_another_type(sound, long):
    """One bit in a row's header turns text into bytes, or a number into null."""
    columns = [column for table in tables.metadata.sorted_tables for column in table.c]
    values = ["CAST({} AS BLOB)", "NULL", "'x'", "0", "9e999"]
    cases = [(column, value) for column in columns for value in values]
    few = [(tables.records.c.id, values[0]), (tables.runs.c.created, "NULL")]
    for column, value in cases if long else [*few, (tables.workloads.c.definition, values[0])]:
        Path("damaged.db").write_bytes(sound)
        overwrite("damaged.db", column, value.format(column.name))
        exercise("damaged.db")


def overwrite(path, column, value):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(
            "PRAGMA writable_schema = ON; PRAGMA ignore_check_constraints = ON;"
            "UPDATE sqlite_master SET sql = replace(sql, ' NOT NULL,', ',') WHERE type = 'table';"
            "PRAGMA writable_schema = RESET"
        )
        with contextlib.suppress(sqlite3.IntegrityError):
            connection.execute(f"UPDATE OR IGNORE {column.table} SET {column.name} = {value}")
