"""The commands of a team's day: tag, gate, find the bad run, and revert it."""

import json

import pytest

from registry import Registry, Schedule, Workload, dispatch, resolve
from registry.rules import default_schedule
from registry.store import Trial
from tests.registry.store.support import location
from tuner.backends.cpu.backend import CpuBackend
from tuner.cli import main

__all__ = ["location"]
SPEC = "dense(f32[48,64], const.f32[64,64])"
# Wide enough for tests that run side by side. The bad schedule is far slower still.
GATE = "check", SPEC, "--max-slowdown", "5"


@pytest.fixture
def cli(capsys, location):
    def run(*arguments, status=0):
        code, text = main([*arguments, "--db", location]), capsys.readouterr()
        assert code == status, text
        return json.loads(text.out) if "--json" in arguments else text.out + text.err

    return run


@pytest.mark.sampled
def test_a_bad_run_fails_the_gate_until_it_is_reverted(cli, location, tmp_path):
    target = "--target", "cpu -threads=1"
    cli("tune", f"ffn: {SPEC}", "--trials", "1", "-q", "--note", "nightly", *target)
    cli("tag", "v1", "--note", "release")
    then = cli("list", "--at", "v1", "--json")
    assert "1 of 1 task pass" in cli(*GATE, *target)

    plain = Schedule(SPEC, target[1])
    plain.anchor.reorder(*reversed(plain.anchor.loops))
    with Registry(location) as db:
        bad = db.start_run(target[1], compiler=CpuBackend.compiler, note="busy machine")
        db.commit_trials(bad, [Trial(plain, then[0]["score"] / 23)])
    assert f"run {bad[:8]}): it runs at 0." in cli(*GATE, *target, status=1)
    assert "recorded at 23.00×" in cli(*GATE, *target, status=1)
    cli(*GATE, *target, "--at", "v1")
    (change,) = cli("diff", "v1", "--json")
    assert (change["workload"], change["after"]["run"]) == ("ffn", bad)
    assert bad[:8] in cli("diff", "v1")

    cli("revert", bad[:8], "--note", "23 times is too good")
    cli(*GATE, *target)
    assert "as at v1" in cli("diff", "v1")
    notes = [entry["note"] for entry in cli("log", "--since", "2h", "--json")]
    assert notes == ["23 times is too good", "busy machine", "release", "nightly"]
    assert "withdrawn" in cli("list", "--history", "--since", "1d")

    with Registry(tmp_path / "other.db") as other:
        other.commit(plain, seconds=1e-9)
    for command in (("import", str(tmp_path / "other.db")), ("prune", "--keep", "1")):
        cli(*command)
        assert cli("list", "--at", "v1", "--json") == then
    assert "v1" in cli("tag")
    cli("tag", "v1", "--delete")
    assert "has no tag 'v1'" in cli("list", "--at", "v1", status=1)


def test_the_gate_names_what_is_not_served_as_required(cli, location):
    with Registry(location) as db:
        run = db.start_run("cpu", compiler="0")
        db.commit_trials(run, [Trial(default_schedule(Workload.parse(SPEC)), 1.0)])
        db.commit(default_schedule(Workload.parse("exp(f32[64])")), seconds=1.0)
    sources = SPEC, "exp(f32[64])", "exp(f32[80])", "softmax(f32[4,9])", "--max-slowdown", "inf"
    faults = [x["fault"] for x in cli("check", *sources, "--json", status=1)]
    assert faults[1] is None and "compiler version 0" in faults[0]
    assert "shared" in faults[2] and "default" in faults[3]
    cli("check", "exp(f32[80])", "--require", "shared")


def test_rename_delete_and_a_beaten_pin(cli, location):
    with Registry(location) as db:
        schedule = default_schedule(Workload.parse(SPEC, "ffn"))
        db.pin(db.commit(schedule, seconds=2.0))
        faster = db.commit(Schedule(schedule.workload), seconds=1.0)
    cli("rename", "ffn", "up")
    assert [(x["workload"], x["beaten_by"]) for x in cli("list", "--json")] == [("up", faster.id)]
    assert f"{faster.id[:8]} is 2.00× as fast" in cli("list")
    (deletion,) = cli("delete", "up", "--json")
    assert cli("list", "--json") == []
    cli("revert", deletion["id"])
    assert cli("list", "--json")[0]["pinned"]
    assert all(word in cli("log") for word in ("commit up", "pin", "rename", "delete up", "revert"))


def test_what_production_wanted_is_tuned(cli, location):
    with Registry(location) as db, dispatch(db, on_miss=db.want):
        resolve("exp(f32[64])")
        resolve("exp(f32[64])", "cpu -mcpu=haswell -threads=7")
    assert "More is wanted for 'cpu -mcpu=haswell" in cli("tune", "--wanted", "--trials", "1", "-q")
    assert "Nothing is wanted" in cli("tune", "--wanted")
    assert "--wanted" in cli("tune", status=2)
