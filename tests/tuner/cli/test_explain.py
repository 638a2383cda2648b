"""`tunebook explain`, run as a user runs it."""

import json

import pytest

from registry import Registry
from tests.registry.dispatch.support import AVX512, dense, tiled
from tuner.cli import main

SWEEP = "dense(f32[n,256], const.f32[512,256])"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_DB", str(tmp_path / "schedules.db"))
    with Registry(tmp_path / "schedules.db") as db:
        return db.commit(tiled(dense(48, name="[red]ffn")), seconds=1e-4)


def test_it_says_which_record_won_and_how_it_differs(record, capsys):
    assert main(["explain", SWEEP, "--dim", "n=48,50", "--target", str(AVX512), "--loops"]) == 0
    printed = capsys.readouterr().out
    for fact in ("exact: ", "shared: ", record.id[:8], "[red]ffn", "not f32[50,256]", "vectorize"):
        assert fact in printed


def test_json_has_the_winner_the_candidates_and_the_nearest(record, capsys):
    arguments = ["explain", dense(50).spec, "--target", str(AVX512), "--json"]
    assert main(arguments) == 0
    (shared,) = json.loads(capsys.readouterr().out)
    assert (shared["kind"], shared["record"]["id"]) == ("shared", record.id)
    assert [each["record"] for each in shared["candidates"]] == [record.id, None]
    assert main([*arguments, "--no-share"]) == 0
    (miss,) = json.loads(capsys.readouterr().out)
    assert (miss["kind"], miss["record"]) == ("default", None)
    assert miss["nearest"]["differences"] == ["its input x0 is f32[48,256], not f32[50,256]"]


def test_a_missing_registry_is_an_error_and_is_not_created(tmp_path, capsys):
    assert main(["explain", "relu(f32[8])", "--db", str(tmp_path / "missing.db")]) == 1
    assert "missing.db" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
