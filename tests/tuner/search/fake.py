"""A machine that exists only as a formula, so that the search can be tested without timing."""

import math
import random

from registry.analysis.estimate import estimate
from registry.schedule import Task
from tuner.measure.measurer import Measurement
from tuner.search.driver import Driver
from tuner.search.fingerprint import fingerprint
from tuner.search.settings import Settings

TARGET = "cpu -mcpu=icelake-server -threads=2"
DENSE = "dense(f32[127,509], const.f32[769,509])"


def cost(schedule):
    """The estimate, and for each decision an effect that only trials can reveal."""
    quirks = (random.Random(f"{n}={v}").gauss(0, 0.12) for n, v in schedule.decisions.items())
    return estimate(schedule) * math.exp(sum(quirks))


class Machine:
    """`speed` is the drift. `fault(schedule)` gives a status to fail with, and `luck(schedule)`
    a factor on a trial's time that no race confirms."""

    def __init__(self, cost=cost, fault=lambda schedule: None, luck=lambda schedule: 1):
        self.cost, self.fault, self.luck = cost, fault, luck
        self.speed, self.peaks, self.busy = 1.0, None, False
        self.trials, self.races = [], []
        self.starts = self.closes = 0

    def __call__(self, target):
        self.starts += 1
        return self

    def start(self):
        pass

    def roofline(self):
        return self.peaks

    def close(self):
        self.closes += 1

    def measure(self, schedules, *, incumbent, **options):
        for schedule in schedules:
            self.trials.append(schedule)
            yield self._timed(schedule, incumbent, self.luck(schedule))

    def race(self, schedules, **options):
        self.races.append(schedules)
        first = next((schedule for schedule in schedules if not self.fault(schedule)), None)
        return [self._timed(schedule, first, 1) for schedule in schedules]

    def _timed(self, schedule, rival, luck):
        if status := self.fault(schedule):
            return Measurement(schedule, status, f"made to be {status}")
        seconds = self.cost(schedule) * luck
        ratio = seconds / self.cost(rival) if rival and not self.fault(rival) else None
        return Measurement(schedule, seconds=seconds / self.speed, ratio=ratio, disturbed=self.busy)

    @property
    def programs(self):
        return [fingerprint(schedule) for schedule in self.trials]

    def tune(self, workloads, db, *, progress=None, **settings):
        tasks = [w if isinstance(w, Task) else Task(w, TARGET) for w in workloads]
        return Driver(tasks, db, Settings(self, **settings), progress).run()
