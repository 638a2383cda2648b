"""A user's own function: tuned, stored, served and shared."""

import functools
import json
import math
import os
import time

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from registry.dispatch import MissWarning
from registry.errors import ArgumentError, DispatchError, TuningError
from registry.exchange import export_records, import_records
from tests.registry.store.support import db, fork, location, wait
from tuner.cli import main
from tuner.report.survey import survey
from tuner.search.tune import TuningWarning

__all__ = ["db", "location"]
SPACE = {"block": [8, 16, 32, 64], "order": ["rows", "columns"]}
X = np.ones(100, "float32")


def scaled(x, factor=2, *, block, order):
    return x * factor, block


def kernel(space=SPACE, **options):
    return tuner.tunable(space, **{"version": 1, **options})(scaled)


def cost(config):
    return (1 + abs(math.log2(config["block"] / 32))) * (1 + (config["order"] == "rows"))


def test_manual_exact_shared_and_default_answers(db):
    f = kernel()
    assert f(X)[1] == 8
    with dispatch(db) as block:
        assert f(X)[1] == 8 and f.resolve(X).kind == "default"
        result = f.tune(db, X, measure=cost)
        assert (result.config, result.stop) == ({"block": 32, "order": "columns"}, "exhausted")
        assert (result.trials, result.speedup) == (8, 6)
        assert f(X)[1] == f(x=X, factor=2)[1] == 32 and f.resolve(X).kind == "exact"
        for other in (f.resolve(X[:7]), f.resolve(X, 3), kernel(version=2).resolve(X)):
            assert (other.kind, other.config["block"]) == ("shared", 32)
        assert "another version" in other.explain()
        assert f.resolve(X.astype("float64")).kind == "default"
        assert kernel({"block": [8, 64], "order": ["columns"]}).resolve(X).config["block"] == 64
        record = f.commit(db, {"block": 16, "order": "rows"}, X, note="by hand")
        assert (f(X)[1], f.resolve(X).kind, f(X, block=64)[1]) == (16, "manual", 64)
        db.unpin(record)
        assert f(X)[1] == 32
    assert f(X)[1] == 8 and [task.name for task in block.misses] == ["scaled"] * 2
    assert tuner.tune(block, db) == [] and f.tune(db, X, measure=cost).new_trials == 0
    with dispatch(db, share=False):
        assert f(X[:7])[1] == 8


def test_pins_under_made_up_targets_go_by_the_nearest_thread_count(db):
    f = kernel()
    for threads, block in ((1, 16), (8, 64)):
        f.commit(db, {"block": block, "order": "rows"}, X, target=f"box -threads={threads}")
    with dispatch(db):
        for threads, block in ((1, 16), (7, 64)):
            assert f.resolve(X, target=f"box -threads={threads}").config["block"] == block


def test_the_nearest_size_lends_what_has_not_failed_here(db):
    f = kernel()
    for size, block in ((10, 16), (90, 64)):
        f.commit(db, {"block": block, "order": "rows"}, X[:size])
    with dispatch(db):
        assert [f(X[:size])[1] for size in (3, 20, 50)] == [16, 16, 64]
        with pytest.warns(TuningWarning):
            f.tune(db, X[:50], trials=2, measure=lambda config: 1 / 0)
        assert f(X[:50])[1] == 16


def test_misses_warn_raise_or_tune(db):
    f = tuner.tunable({"block": [1, 2]})(lambda x, *, block: x + 1)
    with dispatch(db, on_miss="warn"), pytest.warns(MissWarning, match="no configuration for"):
        f(X)
    with dispatch(db, on_miss="error"), pytest.raises(DispatchError):
        f(X)
    with dispatch(db, on_miss=lambda task: {"block": 2}):
        assert (f.resolve(X).kind, f.resolve(X).config) == ("manual", {"block": 2})
    with dispatch(db, on_miss=db.want):
        assert f.resolve(X).missed and db.wanted() == []
    with dispatch(db, on_miss=tuner.tune_on_miss(db)):
        assert (f(X) == 2).all() and f.resolve(X).kind == "exact"


def test_an_edit_makes_records_stale_and_they_seed_the_next_search(db, tmp_path):
    def written(name, body):
        (path := tmp_path / name).write_text(f"def scaled(x, *, block, order):\n    {body}\n")
        exec(compile(path.read_text(), str(path), "exec"), names := {})
        return tuner.tunable({**SPACE, "block": range(8, 400)})(names["scaled"])

    first, same, edited = map(written, "abc", ("return x", "return (x)  # Why", "return x + 0"))
    best = first.tune(db, X, trials=20, seed=0, measure=cost).config
    with dispatch(db):
        assert (same.resolve(X).kind, edited.resolve(X).kind) == ("exact", "shared")
    assert edited.tune(db, X, trials=2, measure=cost).config == best


@pytest.mark.parametrize("reference", [None, "returns", "writes"])
def test_what_is_fast_because_it_is_wrong_is_never_served(reference):
    references = {
        None: None,
        "returns": lambda x, out: 2 * x,
        "writes": lambda x, out: np.multiply(x, 2, out=out) is None or None,
    }

    @tuner.tunable(
        {"how": ["right", "lazy", "half", "spoils", "raises"]}, reference=references[reference]
    )
    def double(x, out, *, how):
        if how == "right":
            time.sleep(1e-3)
        end = {"lazy": 0, "half": 50}.get(how)
        out[:end] = x[:end] * 2
        if how == "spoils":
            x[0] = 7
        if how == "raises":
            raise ValueError("too large")

    x, out, db = X.copy(), 2 * X, Registry(":memory:")  # `out` has the answer from a call before.
    result = double.tune(db, x, out)
    assert (result.config, result.failures) == ({"how": "right"}, 4)
    statuses = {record.config["how"]: record.status for record in db.find()}
    assert statuses == {"right": "ok", "raises": "error"} | dict.fromkeys(
        ("lazy", "half", "spoils"), "wrong"
    )
    assert (x == 1).all() and (out == 2).all()


def test_trials_run_on_copies_that_keep_strides_and_shared_memory():
    whole, seen = np.arange(24.0).reshape(4, 6), set()

    @tuner.tunable({"block": [1, 2]})
    def bump(rows, alias, *, block):
        seen.add((rows.strides, float(rows[0, 0])))
        rows += 1
        return alias["x"].sum()

    result = bump.tune(Registry(":memory:"), whole[1:, ::2], {"x": whole})
    assert result.failures == 0 and whole.sum() == 276
    assert {x for x in seen if not math.isnan(x[1])} == {((48, 16), 6.0)}


def test_a_configuration_that_kills_the_process_is_not_tried_again(tmp_path):
    def measure(config, stop):
        return stop() if config["block"] == 16 else cost(config)

    def interrupt():
        raise KeyboardInterrupt

    f, path = kernel(where=lambda order: order == "rows"), tmp_path / "a.db"
    with pytest.raises(KeyboardInterrupt):
        f.tune(path, X, measure=functools.partial(measure, stop=interrupt))
    dying = functools.partial(measure, stop=lambda: os._exit(9))
    assert wait(fork(lambda: f.tune(path, X, measure=dying))) == 9
    result = f.tune(path, X, measure=lambda config: measure(config, pytest.fail))
    assert (result.trials, result.failures, result.config["block"]) == (4, 1, 32)
    assert [failure.status for failure in Registry(path).failures()] == ["crash"]


def test_a_default_that_kills_the_process_is_not_run_again(tmp_path):
    def double(x, out, *, how):
        if how == "dies":
            os._exit(9)
        out[:] = 2 * x

    path, out, space = tmp_path / "a.db", 0 * X, {"how": ["dies", "right"]}
    f = tuner.tunable(space, reference=lambda x, out: 2 * x)(double)
    assert wait(fork(lambda: f.tune(path, X, out))) == 9
    with pytest.raises(TuningError, match="put another first"):
        tuner.tunable(space)(double).tune(path, X, out)
    assert f.tune(path, X, out).config == {"how": "right"}


def test_a_space_too_large_to_list_is_sampled_and_other_machines_teach():
    names, db = "abcdefgh", Registry(":memory:")
    f = tuner.tunable(dict.fromkeys(names, range(1, 17)), where=lambda a, b: a != b, version=1)(
        lambda **config: None
    )

    def measure(config):
        assert config["a"] != config["b"]
        return 1 + abs(config["c"] - 11) + abs(config["g"] - 5)

    assert f.tune(db, trials=60, seed=0, target="board A", measure=measure).best.seconds <= 2
    assert f.tune(db, trials=3, seed=0, target="board B", measure=measure).best.seconds <= 2


def test_the_commands_history_and_report_serve_them(db, location, tmp_path, capsys):
    f = kernel()
    f.tune(db, X, trials=8, measure=cost, note="first")
    db.tag("v1")
    f.tune(db, X[:7], measure=cost, target="A100")
    pinned = f.commit(db, {"block": 16, "order": "rows"}, X)
    assert {(x.after.config["block"], x.target == "A100") for x in db.diff("v1")} == {
        (16, False),
        (32, True),
    }
    export_records(db, tmp_path / "all.jsonl")
    with Registry(":memory:") as copy:
        assert import_records(copy, tmp_path / "all.jsonl").problems == []
        assert (list(copy.find()), copy.log(), copy.check()) == (list(db.find()), db.log(), [])
        for source, block in ((copy, 16), (copy.at("v1"), 32)):
            with dispatch(source):
                assert f(X)[1] == block
    assert survey(db, {})["rows"][0]["python"] == repr(pinned.config)

    def cli(*arguments):
        assert main([*arguments, "--db", location]) == 0
        return capsys.readouterr().out

    assert "x:[float32,7]" in cli("list") and '"block":16' in cli("show", pinned.id)
    assert json.loads(cli("list", "--target", "A100", "--json"))[0]["config"]["block"] == 32
    assert "Unpinned" in cli("unpin", "scaled") and "Pinned" in cli("pin", pinned.id)
    assert "Removed 14" in cli("prune", "--keep", "1") and "0 bad" in cli("verify")


def test_mistakes_are_named():
    db = Registry(":memory:")
    for error, words, call in (
        (ArgumentError, "a list of values for 'block'", lambda: kernel({"block": 8})),
        (ArgumentError, "does not take its space's", lambda: kernel({"tile": [1]})),
        (ArgumentError, "allows no configuration", lambda: kernel(where=lambda block: block > 99)),
        (ArgumentError, "where= takes 'size'", lambda: kernel(where=lambda size: True)),
        (ArgumentError, "not in the space", lambda: kernel().commit(db, {"block": 9}, X)),
        (ArgumentError, "needs arguments", lambda: kernel().tune(db)),
        (TuningError, "not this machine", lambda: kernel().tune(db, X, target="cpu -mcpu=k8")),
        (TuningError, "its reference fails", lambda: kernel(reference=lambda: 0).tune(db, X)),
    ):
        with pytest.raises(error, match=words):
            call()
    assert list(db.find()) == []
