"""Which record comes first, when machines drift, trials are lucky and candidates fail."""

import dataclasses
import random
import signal

import pytest

from registry import Registry, Schedule, Task
from registry.rules import default_schedule
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.search.fingerprint import fingerprint

TASK = Task(DENSE, TARGET)
DEFAULT = default_schedule(TASK.workload, TARGET)


def least_cost(machine):
    return min(cost(schedule) for schedule in machine.trials if not machine.fault(schedule))


def test_drift_within_a_run_changes_neither_the_proposals_nor_the_winner(db):
    steady, drifting = Machine(), Machine()

    def drift(update):
        drifting.speed = 2 if drifting.speed <= 1 else 0.5

    with Registry(":memory:") as other:
        (expected,) = steady.tune([TASK], other, trials=26, seed=0)
    (result,) = drifting.tune([TASK], db, trials=26, seed=0, progress=drift)
    assert drifting.programs == steady.programs
    assert cost(db.best(TASK).schedule) == least_cost(drifting)
    assert result.speedup == pytest.approx(expected.speedup)


def test_a_run_in_a_fast_minute_does_not_hold_first_place(db):
    machine = Machine()
    machine.speed = 4
    (first,) = machine.tune([TASK], db, trials=3, seed=0)
    machine.speed = 1
    machine.tune([TASK], db, trials=26, seed=0)
    best = db.best(TASK)
    assert cost(best.schedule) == least_cost(machine) < cost(first.best.schedule)
    assert best.seconds > first.best.seconds


def test_a_lucky_trial_does_not_hold_first_place(db):
    machine = Machine(luck=lambda _: 0.01 if len(machine.trials) in (3, 5, 16) else 1)
    machine.tune([TASK], db, trials=17, seed=0)
    best = db.best(TASK)
    assert best.seconds == cost(best.schedule) <= cost(DEFAULT)


class NoisyMachine(Machine):
    """Trials are off by about 8% and races by 3%. The first trial, which sets the unit, is true."""

    def __init__(self, cost, seed):
        self.rng = random.Random(seed)
        super().__init__(cost, luck=lambda _: self.noise(0.08) if len(self.trials) > 1 else 1)

    def noise(self, spread):
        return self.rng.lognormvariate(0, spread)

    def race(self, schedules, **options):
        first, *rest = super().race(schedules)
        return [first, *(dataclasses.replace(m, ratio=m.ratio * self.noise(0.03)) for m in rest)]


def by_rows(stage, choose):
    stage.split(stage.loops[0], choose.one_of("rows", tuple(range(2, 127))))


def plateau(schedule):
    """All but the default are equally fast, so only luck tells them apart."""
    return 2 if schedule.trace[0]["factors"] == [2] else 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_luck_does_not_add_up_in_the_best_score(db, seed):
    machine = NoisyMachine(plateau, seed)
    for trials in range(24, 121, 24):
        (result,) = machine.tune([TASK], db, trials=trials, seed=seed, rules=(by_rows,))
        assert result.best == db.best(TASK)
        assert result.best.trace in [schedule.trace for schedule in machine.races[-1]]
    assert result.best.score == pytest.approx(1, rel=0.12)


def test_more_lucky_trials_than_finalists_leave_the_winner_its_true_score(db):
    machine = Machine(luck=lambda _: 0.01 if len(machine.trials) > 1 else 1)
    (result,) = machine.tune([TASK], db, trials=9, seed=0)
    assert result.best == db.best(TASK)
    assert result.best.score == pytest.approx(cost(result.best.schedule))
    assert result.trials == len(db.records(TASK)) == 9


def test_a_lucky_trial_that_another_process_demoted_stays_demoted(db):
    def demote_the_last(update):
        if update.current.trials == 9:
            *_, last = (record for record in db.history(TASK) if record.original is None)
            demoted.append(db.demote(last, status="wrong", error="elsewhere"))

    machine, demoted = Machine(plateau, luck=lambda _: 0.5 if len(machine.trials) > 1 else 1), []
    machine.tune([TASK], db, trials=10, seed=0, rules=(by_rows,), progress=demote_the_last)
    assert demoted[0].trace not in [record.trace for record in db.records(TASK)]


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


def test_a_wrong_program_is_demoted_under_every_trace(db):
    for factor in range(500, 506):  # All are longer than the loop, and more than a race takes.
        schedule = Schedule(TASK.workload, TARGET)
        schedule.anchor.split(schedule.anchor.loops[0], factor)
        db.commit(schedule, seconds=1e-9)
    culprit = fingerprint(schedule)
    Machine(fault=lambda s: "wrong" if fingerprint(s) == culprit else None).tune(
        [TASK], db, trials=1
    )
    assert [record.trace for record in db.records(TASK)] == [DEFAULT.trace]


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
    assert cost(result.best.schedule) == least_cost(machine)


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
