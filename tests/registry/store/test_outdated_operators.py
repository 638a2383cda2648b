"""Records of norms and attention from revision 0003, when specs had their own definitions."""

import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command

from registry import Workload, dispatch, resolve
from registry.exchange import import_records
from registry.store import Registry, tables, upgrade
from registry.workload import ops, te
from registry.workload.outdated import updated
from tests.registry.store.support import client, sql
from tests.registry.store.test_revisions import TARGET, alembic, revision

FILE = Path(__file__).parent / "fixtures" / "0003-operators.db"
ATTENTION = "attention(f32[1,2,32,16], f32[1,2,32,16], f32[1,2,32,16]"
LAYER_NORM = "layer_norm(f32[16,64], const.f32[64], const.f32[64])"
# The time of the record that each is served, and whether that is pinned
TUNED = {
    LAYER_NORM: (1e-6, False),
    "rms_norm(f32[8,64], const.f32[64], eps=1e-6)": (1e-6, False),  # Stored without a spec
    f"{ATTENTION}, causal=True)": (2e-6, True),
    f"{ATTENTION}, bool[32,32])": (1e-6, False),
}


def assert_carried(db):
    for source in (db, db.at("v1")):
        served = {spec: source.best(spec, TARGET) for spec in TUNED}
        assert {spec: (x.seconds, x.pinned) for spec, x in served.items()} == TUNED
    with dispatch(db):
        assert resolve(Workload.parse(LAYER_NORM), TARGET).kind == "exact"
    # The last is of a model's layer, which had today's hash all along.
    assert [x.seconds for x in db.records(LAYER_NORM)] == [1e-6, 2e-6, 3e-6]
    manual = db.best("rms_norm(f32[n,32] + 1.0, const.f32[32])", TARGET)
    assert manual.pinned and manual.schedule.anchor.loops[1].extent == 4
    # This one copies an operand that today's last stage does not have.
    lost = "layer_norm(f32[4,8], f32[8], f32[8])"
    assert db.best(lost, TARGET) is None
    assert [x.status for x in db.find(workload=lost, retired=True)] == ["error"]
    assert db.check() == []


@pytest.fixture
def old(location):
    command.upgrade(alembic(location), "0003")
    with client(str(FILE)) as source, client(location) as copy:
        for table in tables.metadata.sorted_tables:
            if sa.inspect(source).has_table(table.name):
                names = [column["name"] for column in sa.inspect(source).get_columns(table.name)]
                for row in source.execute(sa.select(*table.c[tuple(names)])).mappings():
                    copy.execute(table.insert(), dict(row))
    return location


def test_they_serve_todays_specs_before_and_after_the_upgrade(old):
    with Registry(old, readonly=True) as reader:
        assert_carried(reader)
        log = reader.log()
        assert (revision(old), upgrade(old).before) == ("0003", "0003")
        assert_carried(reader)
        assert reader.log() == log


def test_an_export_serves_them_too(tmp_path):
    with Registry(":memory:") as db:
        assert import_records(db, FILE.with_suffix(".jsonl")).problems == []
        assert_carried(db)
        assert import_records(db, shutil.copy(FILE, tmp_path)).added == 0


def test_a_reader_sees_what_an_older_tunebook_commits(tmp_path):
    with Registry(path := shutil.copy(FILE, tmp_path), readonly=True) as reader:
        before = reader.version()
        sql(path, "UPDATE records SET seconds = 5e-7, score = 5e-7 WHERE seconds = 3e-6")
        assert reader.version() != before
        assert reader.best(LAYER_NORM, TARGET).seconds == 5e-7


def test_a_users_stages_of_the_same_names_are_left_alone():
    x = te.placeholder((4, 4), "float32")
    products = te.compute((4, 4), lambda i, j: x[i, j] * x[j, i], "products")
    scores = te.compute((4, 4), lambda i, j: te.tanh(products[i, j] * 0.5), "scores")
    assert updated(Workload([x], [ops.softmax(scores)])) is None
