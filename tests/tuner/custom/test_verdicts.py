"""A verdict holds only while all that it depended on stays the same."""

import functools
import os
import types

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from registry.store import Check
from registry.store.commits import outcome
from tests.tuner.custom.test_checks import untimed

__all__ = ["untimed"]
STEPS = {"step": [1, 4]}
X = np.arange(1.0, 17)
LENGTH = 8


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry


def head(x, length, step):
    """Right only if `step` divides `length`."""
    return x[: length // step * step].sum()


def from_global(length, monkeypatch):
    monkeypatch.setitem(globals(), "LENGTH", length)
    return lambda x, *, step: head(x, LENGTH, step)


def from_helper(length, _):
    helper = (lambda: 8) if length == 8 else (lambda: 6)
    return lambda x, *, step: head(x, helper(), step)


def from_default(length, _):
    def helper(n=length):
        return n

    return lambda x, *, step: head(x, helper(), step)


def from_module(length, _):
    (module := types.ModuleType("settings")).length = length
    return lambda x, *, step: head(x, module.length, step)


def from_class(length, _):
    settings = type("Settings", (), {"length": length})()
    return lambda x, *, step: head(x, settings.length, step)


def from_wrapped(length, _):
    helper = functools.cache(functools.partial(lambda n: n, length))
    return lambda x, *, step: head(x, helper(), step)


def from_array(length, _):
    lengths = np.array([length])
    return lambda x, *, step: head(x, lengths[0], step)


def beside_a_counter(length, _):
    state, seen = {"calls": 0, "length": length}, []

    def total(x, *, step):
        state["calls"] += 1
        seen.append(step)
        return head(x, state["length"], step)

    return total


MAKERS = [from_global, from_helper, from_default, from_module, from_class, from_wrapped]


@pytest.mark.parametrize("make", [*MAKERS, from_array, beside_a_counter])
def test_neither_a_winner_nor_a_failure_outlives_a_value(make, db, monkeypatch):
    def kernel(length):
        return tuner.tunable(STEPS, version=1)(make(length, monkeypatch))

    assert kernel(6).tune(db, X).config == {"step": 1}
    assert (eight := kernel(8)).tune(db, X).config == {"step": 4}
    with dispatch(db):
        assert eight.resolve(X).kind == "exact" and eight.tune(db, X).new_trials == 0
        assert kernel(6)(X) == 21 and kernel(6).resolve(X).kind == "exact"


def test_a_value_that_changes_inside_a_block_is_noticed(db):
    settings = {"length": 8}
    f = tuner.tunable(STEPS)(lambda x, *, step: head(x, settings["length"], step))
    f.tune(db, X)
    with dispatch(db):
        assert f(X) == 36
        settings["length"] = 6
        assert f(X) == 21 and "passed over: here, its result has 10.0" in f.resolve(X).explain()


def test_instances_and_functions_among_the_arguments_are_told_apart(db):
    class Head:
        def __init__(self, length):
            self.length, self.calls = length, 0

        @tuner.tunable(STEPS)
        def total(self, x, *, step):
            self.calls += 1
            return head(x, self.length, step)

    given = tuner.tunable(STEPS)(lambda x, length, *, step: head(x, length(), step))
    assert Head.total.tune(db, eight := Head(8), X).config == {"step": 4}
    assert given.tune(db, X, lambda: 8).config == {"step": 4}
    with dispatch(db):
        assert [eight.total(X), Head(6).total(X), eight.calls] == [36, 21, 1]
        assert Head.total.resolve(eight, X).kind == "exact"
        assert [given(X, lambda: 8), given(X, lambda: 6)] == [36, 21]


@pytest.mark.parametrize("key", [None, np.shape])
def test_other_strides_are_checked(db, key):
    f = tuner.tunable({"order": ["C", "K"]}, key=key)(lambda x, *, order: x.ravel(order))
    square = X.reshape(4, 4)
    assert f.tune(db, square).config == {"order": "K"}
    with dispatch(db):
        assert (f(square)[1], f(square.T)[1]) == (2, 5)


def test_a_call_in_place_is_checked(db):
    @tuner.tunable({"buffered": [True, False]})
    def reverse(x, out, *, buffered):
        source = x.copy() if buffered else x
        for n in range(len(x)):
            out[n] = source[-1 - n]

    assert reverse.tune(db, X, 0 * X).config == {"buffered": False}
    with dispatch(db):
        reverse(X, out := 0 * X)
        reverse(same := X.copy(), same)
    assert same.tolist() == out.tolist() == X[::-1].tolist()


def test_a_call_that_gives_one_parameter_itself_is_checked(db):
    f = tuner.tunable({**STEPS, "length": [16]})(lambda x, *, step, length: head(x, length, step))
    assert f.tune(db, X).config == {"step": 4, "length": 16}
    with dispatch(db):
        assert [f(X), f(X, length=6)] == [136, 21]


def test_a_lent_configuration_is_checked_once_and_a_tuned_one_never(db):
    steps = []

    @tuner.tunable(STEPS)
    def total(x, *, step):
        steps.append(step)
        return head(x, len(x), step)

    total.tune(db, X)
    for is_first in (True, False):
        steps.clear()
        with dispatch(db) as block:
            assert total(X) == 136 and steps == [4]
            assert [total(X[:8]), total(X[:6]), total(X[:8])] == [36, 21, 36]
        assert (steps == [4, 4, 1, 4]) != is_first
        assert [answer.kind for answer in block.resolutions] == ["exact", "shared", "default"]


def rough(x, *, error):
    return x * (1 + error)


def test_a_reference_a_tolerance_and_a_measure_each_have_their_own_verdicts(db):
    def kernel(**options):
        return tuner.tunable({"error": [0, 0.01]}, **options)(rough)

    for options, error in (
        ({}, 0),
        ({"tolerance": 0.1}, 0.01),
        ({"reference": lambda x: x * 1.01}, 0.01),
        ({"reference": lambda x: x * 1.0}, 0),
    ):
        assert kernel(**options).tune(db, X).config == {"error": error}
    for measure, error in (
        (lambda config: 1 - config["error"], 0.01),
        (lambda config: 2 + config["error"], 0),
        (None, 0),
    ):
        f = kernel(version="measured")
        assert f.tune(db, X, measure=measure).config == {"error": error}
        with dispatch(db):
            assert f.resolve(X).config == {"error": error}
    (f := kernel(reference=lambda x: x)).tune(db, X, measure=lambda config: 1 - config["error"])
    with dispatch(db):
        assert (f(X) == X).all()


def test_tuning_again_notices_what_no_digest_sees(db, monkeypatch):
    f = tuner.tunable(STEPS, reference=lambda x: x[: int(os.environ["HEAD"])].sum())(
        lambda x, *, step: head(x, int(os.environ["HEAD"]), step) + int(os.environ["OFF"])
    )
    monkeypatch.setenv("HEAD", "8")
    monkeypatch.setenv("OFF", "1")
    with pytest.warns(UserWarning, match="no configuration"):
        f.tune(db, X)
    monkeypatch.setenv("OFF", "0")
    assert f.tune(db, X).config == {"step": 4}
    monkeypatch.setenv("HEAD", "6")
    assert f.tune(db, X).config == {"step": 1}
    with dispatch(db):
        assert f(X) == 21


def test_records_whose_version_is_the_source_alone_serve_after_a_check(db):
    f = tuner.tunable(STEPS)(lambda x, *, step: head(x, len(x), step))
    for x, result in (
        (X, outcome("ok", 1, 1, None)),
        (X[:6], outcome("ok", 1, 1, None)),
        (X[:7], None),
    ):
        task = f.resolve(x).task
        check = Check(user_inputs=True)
        db.configurations.commit(task.unqualified, task.target, {"step": 4}, result, check=check)
    with dispatch(db):
        assert [f.resolve(x).kind for x in (X, X[:6], X[:7])] == ["exact", "default", "manual"]
