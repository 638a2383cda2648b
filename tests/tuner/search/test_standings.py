"""Which record comes first, when machines drift, trials are lucky and candidates fail."""

import signal

import pytest

from registry import Registry, Task
from registry.rules import default_schedule
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.search.fingerprint import fingerprint

TASK = Task(DENSE, TARGET)
DEFAULT = default_schedule(TASK.workload, TARGET)


def truly_best(machine):
    return min(cost(schedule) for schedule in machine.trials if not machine.fault(schedule))


def test_drift_within_a_run_changes_neither_the_proposals_nor_the_winner(db):
    steady, drifting = Machine(), Machine()

    def drift(update):
        drifting.speed = 2 if drifting.speed <= 1 else 0.5

    with Registry(":memory:") as other:
        (expected,) = steady.tune([TASK], other, trials=26, seed=0)
    (result,) = drifting.tune([TASK], db, trials=26, seed=0, progress=drift)
    assert drifting.programs == steady.programs
    assert cost(db.best(TASK).schedule) == truly_best(drifting)
    assert result.speedup == pytest.approx(expected.speedup)


def test_a_run_in_a_fast_minute_does_not_hold_first_place(db):
    machine = Machine()
    machine.speed = 4
    (first,) = machine.tune([TASK], db, trials=3, seed=0)
    machine.speed = 1
    machine.tune([TASK], db, trials=26, seed=0)
    best = db.best(TASK)
    assert cost(best.schedule) == truly_best(machine) < cost(first.best.schedule)
    assert best.seconds > first.best.seconds


def test_a_lucky_trial_does_not_hold_first_place(db):
    machine = Machine(luck=lambda _: 0.01 if len(machine.trials) in (3, 5, 16) else 1)
    machine.tune([TASK], db, trials=17, seed=0)
    best = db.best(TASK)
    assert best.seconds == cost(best.schedule) <= cost(DEFAULT)


def test_a_run_killed_before_its_final_has_it_on_resuming(db):
    def die(*arguments, **options):
        raise KeyboardInterrupt

    machine = Machine(luck=lambda _: 0.01 if len(machine.trials) == 5 else 1)
    machine.race = die
    with pytest.raises(KeyboardInterrupt):
        machine.tune([TASK], db, trials=5, seed=0)
    assert db.best(TASK).seconds < cost(db.best(TASK).schedule)
    (result,) = Machine().tune([TASK], db, trials=5)
    assert (result.new_trials, result.best.seconds) == (0, cost(db.best(TASK).schedule))


def test_a_claimed_time_is_retimed_and_a_pin_stays(db):
    def plain(task, schedule):
        schedule.anchor.split(schedule.anchor.loops[0], 3)
        return True

    (manual,) = db.commit_manual([TASK], plain)
    claimed = db.commit(manual.schedule, seconds=1e-12)
    (result,) = Machine().tune([TASK], db, trials=4)
    assert db.record(claimed.id).retired
    assert db.best(TASK) == result.pinned != result.best
    assert result.pinned.seconds == cost(manual.schedule)


def test_a_leader_that_turns_out_wrong_is_demoted(db):
    (first,) = Machine().tune([TASK], db, trials=17, seed=0)
    culprit = fingerprint(first.best.schedule)
    machine = Machine(fault=lambda s: "wrong" if fingerprint(s) == culprit else None)
    machine.tune([TASK], db, trials=18)
    assert culprit not in [fingerprint(record.schedule) for record in db.records(TASK)]


@pytest.mark.parametrize("status", ["timeout", "error"])
def test_when_no_candidate_works_the_search_soon_ends_and_says_why(db, status):
    (result,) = Machine(fault=lambda _: status).tune([TASK], db, trials=1000)
    assert (result.best, result.stop, db.best(TASK)) == (None, "failed", None)
    assert f"made to be {status}" in result.error
    assert result.failures == result.trials == len(db.history(TASK)) < 32


def test_a_default_that_fails_does_not_end_the_search(db):
    machine = Machine(fault=lambda s: "crash" if s.trace == DEFAULT.trace else None)
    (result,) = machine.tune([TASK], db, trials=12, seed=0)
    assert (result.error, result.failures, result.default_seconds) == (None, 1, None)
    assert cost(result.best.schedule) == truly_best(machine)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_while_storing_loses_no_trial(db, monkeypatch, number, error):
    machine, commit = Machine(), db.commit_trials

    def interrupted(run, trials):
        if len(machine.trials) == 6:
            signal.raise_signal(number)
        return commit(run, trials)

    monkeypatch.setattr(db, "commit_trials", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            machine.tune([TASK], db, trials=12)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (len(db.history(TASK)), machine.closes) == (6, 1)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    machine.tune([TASK], db, trials=12)
    assert len(set(machine.programs)) == len(machine.programs) == 12
