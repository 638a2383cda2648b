"""Several tasks in one call: sharing the time, failing alone, and what progress shows."""

import io
import sys
from types import SimpleNamespace

import pytest

from registry import Task
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.search import budget, driver, task_search as search
from tuner.search.progress import reporter


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (driver, search):
        monkeypatch.setattr(module, "time", clock)
    return clock


def a_second_a_trial(clock, cost=cost):
    def luck(schedule):
        clock.now += 1
        return 1

    return Machine(cost, luck=luck)


def dense(rows, **keywords):
    return Task(f"dense(f32[{rows},509], const.f32[769,509])", TARGET, **keywords)


@pytest.mark.parametrize("heavy", [0, 1])
def test_time_goes_where_the_weight_is(db, clock, heavy):
    tasks = [dense(126 + n, weight=200 if n == heavy else 1) for n in range(2)]
    results = a_second_a_trial(clock).tune(tasks, db, seconds=40, seed=0)
    assert results[heavy].trials > 3 * results[1 - heavy].trials > 0
    assert [(r.stop, r.error) for r in results] == [("seconds", None)] * 2
    assert clock.now < 40 + 8  # This machine does not break off a batch.


def test_a_task_that_improves_is_preferred_to_one_that_does_not():
    flat = [(1, 1, 1.0), (9, 2, 1.0), (17, 3, 1.0)]
    falling = [(1, 1, 2.0), (9, 2, 1.5), (17, 3, 1.0)]
    assert budget.expected_gain(falling, 1) > budget.expected_gain(flat, 1) > 0


def test_a_converged_task_stops_before_the_time_is_up(db, clock, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE", 16)
    (result,) = a_second_a_trial(clock, lambda _: 1e-3).tune([DENSE], db, seconds=1e6)
    assert (result.stop, result.trials) == ("converged", 17)


def test_tasks_that_get_no_turn_say_so(db, clock):
    results = a_second_a_trial(clock).tune([dense(1), dense(2), dense(300)], db, seconds=1)
    assert [result.trials for result in results] == [0, 0, 1]
    assert "allow more seconds" in results[0].error


def test_too_little_time_for_all_goes_to_searching_the_heaviest(db, clock):
    results = a_second_a_trial(clock).tune([dense(n) for n in range(60, 120)], db, seconds=40)
    started = [result for result in results if not result.is_unreached]
    assert 2 < len(started) < 20 and started == results[-len(started) :]
    assert sum(result.trials - 1 for result in started) > 15


def test_many_tasks_under_both_limits_all_spend_their_trials(db, clock):
    machine = a_second_a_trial(clock)
    results = machine.tune([dense(n) for n in range(20, 30)], db, seconds=1e6, trials=3)
    assert {(result.trials, result.stop) for result in results} == {(3, "trials")}


def test_one_failing_task_does_not_stop_the_others(db):
    def fault(schedule):
        if schedule.workload == dense(2).workload:
            raise ZeroDivisionError("a bug")

    results = Machine(fault=fault).tune([dense(1), dense(2), dense(3)], db, trials=3)
    assert [result.trials for result in results] == [3, 0, 3]
    assert [result.error for result in results] == [None, "ZeroDivisionError('a bug')", None]


def test_a_task_too_large_for_the_machine_fails_before_any_trial(db):
    machine, seen = Machine(), []
    machine.tune(
        [dense(1), "relu(f32[1000000,1000000])"],
        db,
        trials=1,
        progress=lambda update: seen.append((len(machine.trials), update.current.error)),
    )
    assert [count for count, _ in seen] == [0, 1]
    assert "GiB of memory" in seen[0][1]


def test_the_time_left_follows_the_trials_left(db, clock):
    seen = []
    a_second_a_trial(clock).tune(
        [dense(30), dense(31)], db, trials=5, progress=lambda u: seen.append(u.remaining)
    )
    assert seen == [None, 5, 4, 0]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_table_on_a_terminal_and_lines_elsewhere(db, clock, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with reporter(True, 5) as report:
        tasks = [dense(30, name="[red]first"), dense(31, name="second")]
        a_second_a_trial(clock).tune(tasks, db, trials=5, progress=report)
    text = stream.getvalue()
    assert all(part in text for part in ("[red]first", "5/5", "µs", "×", "00:05 left"))
    assert ("\x1b[" in text, "vs default" in text) == (terminal, terminal)


def test_a_task_that_gets_one_round_tries_the_kind_of_schedule_that_is_far_ahead(db, clock):
    # Winograd is no default where the weights change from call to call.
    conv = Task("conv2d(f32[1,128,56,56], f32[128,128,3,3], padding=1)", TARGET)
    machine = a_second_a_trial(clock, lambda s: 5e-3 if s.is_strict else 2e-3)
    (result,) = machine.tune([conv], db, seconds=2)
    assert (result.trials, result.best.is_strict) == (2, False)
