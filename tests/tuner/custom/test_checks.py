"""However a user's function delivers its result, a wrong configuration is found out."""

import array
import dataclasses
import signal
import sys
import threading
import types

import numpy as np
import pytest
import torch

import tuner
from registry import Registry
from registry.errors import TuningError
from tuner.custom.harness import Harness
from tuner.measure.timing import Timing

X = np.arange(8)
DOUBLED = (2 * X).tolist()


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Every challenger is twice as fast as the one before, so only the check can stop it."""
    tried = []

    def challenge(self, config, rival):
        tried.append(config)
        return Timing(1e-3, 0.5)

    def race(self, configs):
        ages = [tried[::-1].index(config) for config in configs]
        return [Timing(1e-3, 2.0 ** (age - ages[0])) for age in ages]

    monkeypatch.setattr(Harness, "challenge", challenge)
    monkeypatch.setattr(Harness, "race", race)


def verdicts(function, *arguments, hows=("right", "wrong", "also right"), **options):
    with Registry(":memory:") as db:
        tuner.tunable({"how": hows}, **options)(function).tune(db, *arguments, seed=0)
        return {record.config["how"]: record.status for record in db.find()}


FOUND_OUT = {"right": "ok", "wrong": "wrong", "also right": "ok"}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    y: object


class Plain:
    def __init__(self, y):
        self.y = y


WRAPPERS = {
    "bytes": np.ndarray.tobytes,
    "bytearray": lambda y: bytearray(y.tobytes()),
    "array": lambda y: array.array("q", y),
    "namespace": lambda y: types.SimpleNamespace(y=y),
    "slots": Frozen,
    "object": lambda y: (1, Plain([y])),
    "set": lambda y: set(y.tolist()),
    "keys": lambda y: dict.fromkeys(y.tolist(), 0),
    "many keys": lambda y: {n: int(y[n % 8]) for n in range(40)},
    "strings": lambda y: [str(n) for n in y],
    "tensor": torch.from_numpy,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_results_of_any_form_are_compared(wrap):
    def double(x, *, how):
        return wrap(x * (3 if how == "wrong" else 2))

    assert verdicts(double, X) == FOUND_OUT
    assert verdicts(double, X, reference=lambda x: wrap(x + x)) == FOUND_OUT


def test_named_results_pair_up_by_name():
    def ends(x, *, how):
        return {"low": 7, "high": 0} if how == "wrong" else {"high": 7, "low": 0}

    assert verdicts(ends, X, reference=lambda x: {"low": 0, "high": 7}) == FOUND_OUT


OUTPUTS = {
    "int64": lambda: np.array(DOUBLED),
    "uint8": lambda: np.array(DOUBLED, "uint8"),
    "complex": lambda: np.array(DOUBLED, "complex64"),
    "padded floats": lambda: np.array([*DOUBLED, 5.0, 5.0]),
    "padded integers": lambda: np.array([*DOUBLED, 5, 5]),
    "list": lambda: list(DOUBLED),
    "dict": lambda: dict(enumerate(DOUBLED)),
    "bytearray": lambda: bytearray(DOUBLED),
    "integer tensor": lambda: torch.tensor(DOUBLED),
    "bfloat16 tensor": lambda: torch.tensor(DOUBLED, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("holder", [None, Plain])
@pytest.mark.parametrize("used", OUTPUTS.values(), ids=OUTPUTS)
def test_an_old_answer_in_an_output_hides_no_gap(used, holder):
    def double(x, out, *, how):
        for n in range(7 if how == "wrong" else 8):
            (out.y if holder else out)[n] = 2 * int(x[n])

    assert verdicts(double, X, holder(used()) if holder else used()) == FOUND_OUT


@pytest.mark.parametrize("used", [np.array(DOUBLED), np.zeros(8, int), X > 3], ids=str)
def test_a_gap_is_found_in_the_first_configuration_against_a_returned_answer(used):
    def answer(x, out):
        return (x > 3) if out.dtype == bool else 2 * x

    def fill(x, out, *, how):
        start = how == "wrong"  # The answer is 0 there.
        out[start:] = answer(x, out)[start:]

    hows = "wrong", "right", "also right"
    assert verdicts(fill, X, used, hows=hows, reference=answer) == FOUND_OUT


def test_an_answer_left_in_freed_memory_hides_no_gap():
    def double(x, *, how):
        out = np.empty(8)
        for n in range(7 if how == "wrong" else 8):
            out[n] = 2 * x[n]
        return out

    assert verdicts(double, X) == FOUND_OUT


def test_indices_stay_in_range_and_offsets_sorted_and_the_arguments_untouched():
    faults = []

    def sums(offsets, columns, counts, log, *, how):
        if (np.diff(offsets) < 0).any() or not set(columns) <= {0, 1, 2}:
            faults.append((offsets, columns))
        np.add.at(counts, columns[: offsets[-1]], 1)
        log.y.append(len(columns))

    counts, log = np.zeros(3, int), Plain([])
    found = verdicts(sums, np.array([0, 0, 1, 3]), np.array([2, 0, 2]), counts, log)
    assert set(found.values()) == {"ok"} and not faults and not counts.any() and not log.y


def test_an_object_may_keep_scratch_space_and_note_its_configuration():
    def double(owner, x, *, how):
        owner.how, owner._cache[how] = how, 1
        return 2 * x

    owner = Plain(None)
    owner._cache = {}
    assert set(verdicts(double, owner, X).values()) == {"ok"}


def test_work_that_cannot_be_seen_is_refused():
    outer = np.zeros(8)

    def into_a_closure(x, *, how):
        outer[:] = x

    for words, function, argument in (
        ("returns a generator", lambda x, *, how: (n for n in x), X),
        ("its lock cannot be looked into", lambda x, *, how: None, threading.Lock()),
        ("writes to none of its arguments", into_a_closure, X),
    ):
        with pytest.raises(TuningError, match=words):
            verdicts(function, argument)


def test_sys_exit_is_a_failed_trial_unless_a_signal_asked_for_it():
    def leaves(x, *, how):
        return sys.exit(3) if how == "wrong" else x

    assert verdicts(leaves, X) == FOUND_OUT | {"wrong": "error"}

    def signalled(x, *, how):
        return signal.raise_signal(signal.SIGUSR1) if how == "wrong" else x

    former = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            verdicts(signalled, X)
    finally:
        signal.signal(signal.SIGUSR1, former)
