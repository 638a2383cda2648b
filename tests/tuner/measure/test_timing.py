"""The timing policy, on a simulated machine."""

import pytest

from tuner.measure import contention
from tuner.measure.timing import Contender, Timer


class Machine:
    """Its calls take twice as long on cold caches, and `slowdown(now)` times as long always."""

    def __init__(self, slowdown=lambda now: 1.0):
        self.now, self.cached, self.slowdown = 0.0, None, slowdown
        self.timer = Timer(lambda: self.now)

    def kernel(self, seconds):
        def run(calls):
            cold = seconds if self.cached is not run and seconds < 0.02 else 0
            took = (calls * seconds + cold) * self.slowdown(self.now) + 50e-9
            self.now, self.cached = self.now + took, run
            return took

        return Contender(run, run(1))

    def challenge(self, seconds, rival):
        candidate, before = self.kernel(seconds), self.now
        return self.timer.challenge(candidate, rival), self.now - before


@pytest.mark.parametrize("seconds", [2e-9, 2e-7, 5e-5, 3e-3, 0.5])
def test_times_exclude_the_clock_and_cold_caches(seconds):
    machine = Machine()
    timing, _ = machine.challenge(0.9 * seconds, machine.kernel(seconds))
    assert timing.seconds == pytest.approx(0.9 * seconds, rel=0.01)
    assert timing.ratio == pytest.approx(0.9, rel=0.01)
    alone, _ = machine.challenge(seconds, None)
    assert (alone.seconds, alone.ratio) == (pytest.approx(seconds, rel=0.01), None)


def test_effort_goes_to_likely_winners():
    machine = Machine()
    rival = machine.kernel(3e-3)
    machine.challenge(3e-3, rival)
    costs = [machine.challenge(3e-3 * ratio, rival)[1] for ratio in (10, 1.5, 0.98)]
    assert costs[0] == 0
    assert costs[0] < costs[1] < costs[2] < 0.05


def test_a_lucky_minute_changes_seconds_but_not_ratios():
    machine = Machine(lambda now: 2.0 if now < 60 else 1.0)
    rival = machine.kernel(1e-3)
    machine.challenge(1e-3, rival)
    machine.now = 61
    timing, _ = machine.challenge(1.2e-3, rival)
    assert (timing.seconds, timing.ratio) == pytest.approx((1.2e-3, 1.2), rel=0.01)


def test_a_race_cancels_drift_and_ignores_a_hiccup():
    machine = Machine(lambda now: 5.0 if 0.05 < now < 0.055 else 1 + 3 * now)
    timings = machine.timer.race([machine.kernel(seconds) for seconds in (1e-3, 0.95e-3, 2e-3)])
    assert [timing.ratio for timing in timings] == pytest.approx([1, 0.95, 2], rel=0.025)


def test_a_measurement_is_taken_again_while_it_is_disturbed(monkeypatch):
    monkeypatch.delenv("TUNEBOOK_ASSUME_QUIET")
    machine = Machine(lambda now: 3.0 if now > 1 else 1.0)
    lost = [0.0]
    monkeypatch.setattr(contention, "_lost", lambda: ({"main": lost[0]}, 0.0))
    rival, candidate, takes = machine.kernel(1e-3), machine.kernel(0.9e-3), []

    def take(preempted):
        takes.append(machine.timer.challenge(candidate, rival))
        lost[0] += len(takes) <= preempted
        return takes[-1:]

    for preempted, count, disturbed in ((0, 1, False), (1, 2, False), (9, 3, True)):
        takes.clear()
        (timing,) = machine.timer.retake_if_disturbed(lambda n=preempted: take(n))
        assert (len(takes), timing.disturbed) == (count, disturbed)
    takes.clear()
    machine.now = 1.01  # The rival's own time triples.
    assert not machine.timer.retake_if_disturbed(lambda: take(0))[0].disturbed and takes[0].unsteady


@pytest.mark.parametrize(("waits", "is_spoiled"), [([0.05] * 64, False), ([0] * 63 + [0.2], True)])
def test_many_threads_are_judged_by_the_one_that_waited_longest(monkeypatch, waits, is_spoiled):
    monkeypatch.setattr(contention, "_lost", lambda: (dict(enumerate(waits)), 0.0))
    assert contention._is_spoiled(({}, 0.0), 1.0) == is_spoiled
