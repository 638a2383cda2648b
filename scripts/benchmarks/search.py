"""Does the cost model earn its place? Race the search against random sampling, over several seeds.

Each program is measured once and its time is shared by every arm, so that luck favours none. Then
the search's leaders after 4, 8, … trials race random search's winner afresh. An arm *reaches* it at
the first of those that comes within 1%.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from registry import Registry, Schedule, Task
from registry.dispatch.relatives import RelativeCache
from scripts.benchmarks.race import describe_machine
from tuner.measure.measurer import Measurement, Measurer
from tuner.search.driver import Driver
from tuner.search.evolution import Evolution
from tuner.search.fingerprint import fingerprint
from tuner.search.leaderboard import FINALISTS, Leaderboard
from tuner.search.learning import training
from tuner.search.learning.cost_model import Examples, Experience, Predictor
from tuner.search.resources import Resources
from tuner.search.result import Progress
from tuner.search.settings import Settings
from tuner.search.space import Candidate, Space

# A workload, and the relatives that the registry holds in the third arm.
PROBLEMS = {
    "dense": (
        "dense(f32[127,509], const.f32[769,509])",
        ["dense(f32[64,768], const.f32[512,768])", "dense(f32[200,256], const.f32[1000,256])"],
    ),
    "conv2d": (
        "conv2d(f32[1,128,28,28], const.f32[128,128,3,3], padding=1)",
        [
            "conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1)",
            "conv2d(f32[1,256,14,14], const.f32[256,256,3,3], padding=1)",
        ],
    ),
}
WITHIN = 1.01


class Memo:
    """A measurer that times each program once, beside one yardstick."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._known: dict[tuple[str, bytes], Measurement] = {}
        self._yardsticks: dict[str, Measurement] = {}
        self.asked: list[Schedule] = []

    def start(self) -> None:
        self._measurer.start()

    def roofline(self) -> None:
        """No task is stopped early."""

    def close(self) -> None:
        """The workers outlive each run."""

    def measure(
        self, schedules: Iterable[Schedule], *, incumbent: Schedule | None = None, **_: object
    ) -> Iterator[Measurement]:
        schedules = list(schedules)
        self.asked += schedules
        return iter(self._beside(incumbent, schedules))

    def race(self, schedules: Iterable[Schedule], **_: object) -> list[Measurement]:
        schedules = list(schedules)
        return self._beside(schedules[0], schedules) if schedules else []

    def seconds(self, schedules: Sequence[Schedule]) -> list[float]:
        return [result.seconds or math.inf for result in self._recall(schedules)]

    def _beside(self, rival: Schedule | None, schedules: list[Schedule]) -> list[Measurement]:
        unit = rival and self._recall([rival])[0].seconds
        return [
            dataclasses.replace(m, schedule=s, ratio=m.seconds and unit and m.seconds / unit)
            for s, m in zip(schedules, self._recall(schedules), strict=True)
        ]

    def _recall(self, schedules: Sequence[Schedule]) -> list[Measurement]:
        keys = [(schedule.workload.hash, fingerprint(schedule)) for schedule in schedules]
        new = [
            (k, s)
            for k, s in dict(zip(keys, schedules, strict=True)).items()
            if k not in self._known
        ]
        for start in range(0, len(new), 32):
            self._time(dict(new[start : start + 32]))
        return [self._known[key] for key in keys]

    def _time(self, batch: dict[tuple[str, bytes], Schedule]) -> None:
        """The yardstick never changes. One that followed the leader would follow its luck too, and
        make whatever is measured later look faster."""
        first = next(iter(batch.values()))
        if first.workload.hash not in self._yardsticks:
            some = [each.schedule for each in _random_search(Task(first.workload), 24, seed=-1)]
            timed = self._measurer.measure(some, incumbent=some[0])
            self._yardsticks[first.workload.hash] = min(timed, key=lambda m: m.ratio or math.inf)
        yardstick = self._yardsticks[first.workload.hash]
        results = self._measurer.measure(batch.values(), incumbent=yardstick.schedule)
        for key, result in zip(batch, results, strict=True):
            seconds = result.ratio and result.ratio * yardstick.seconds
            self._known[key] = dataclasses.replace(result, seconds=seconds)

    def fastest(self, schedules: Sequence[Schedule], count: int) -> list[Schedule]:
        times = self.seconds(schedules)
        return [schedules[n] for n in np.argsort(times, kind="stable")[:count]]

    def ratios(self, schedules: Sequence[Schedule]) -> list[float]:
        """Timed afresh and together, so that no earlier luck counts."""
        return [result.ratio or math.inf for result in self._measurer.race(schedules)]


def main() -> None:
    args = _arguments()
    print(describe_machine("lightgbm"))
    started = time.monotonic()
    for done, name in enumerate(args.only or PROBLEMS):
        if done and (time.monotonic() - started) / done * (done + 1) > 60 * args.minutes:
            print(f"\nno time for {name} in {args.minutes:g} minutes: run it with --only {name}")
            continue
        with Measurer() as measurer:
            _compare(*PROBLEMS[name], Memo(measurer), args)
    _cost_of_proposing(args.trials // 4)


def _compare(spec: str, related: list[str], memo: Memo, args: argparse.Namespace) -> None:
    task, half = Task(spec), args.trials // 2
    allowed = f"of {half} allowed, or {half // 2} with relatives"
    print(f"\n{spec}\ntrials to reach the best of {args.trials} random ones, {allowed}:")
    print(
        "seed  random gain  search gain  trials  with relatives  rank correlation  from relatives"
    )
    with Registry(":memory:") as stock:
        for other in related:
            search(Task(other), stock, memo, half, seed=0)
        rows = [_one_seed(task, stock, memo, args.trials, seed) for seed in range(args.seeds)]
    _show("median", [statistics.median(column) for column in zip(*rows, strict=True)])


def _one_seed(task: Task, stock: Registry, memo: Memo, trials: int, seed: int) -> list[float]:
    sampled = _random_search(task, trials, seed)
    times = memo.seconds([candidate.schedule for candidate in sampled])
    with Registry(":memory:") as empty, Registry(":memory:") as stocked:
        stocked.merge(list(stock.definitions()), stock.runs(), list(stock.find(retired=True)))
        cold = search(task, empty, memo, trials // 2, seed)
        warm = search(task, stocked, memo, trials // 4, seed)
    cold_times = memo.seconds(cold)

    # As `tune` does, random search ends with a race of its finalists.
    finalists = memo.fastest([candidate.schedule for candidate in sampled], FINALISTS)
    winner = finalists[int(np.argmin(memo.ratios(finalists)))]
    marks = sorted({max(trials >> shift, 1) for shift in range(1, 7)})
    leaders = [memo.fastest(arm[:mark], 1)[0] for arm in (cold, warm) for mark in marks]
    _, default, *ratios = memo.ratios([winner, sampled[0].schedule, *leaders])
    arms = ratios[: len(marks)], ratios[len(marks) :]
    reached = [
        min(
            (mark for mark, ratio in zip(marks, arm, strict=True) if ratio <= WITHIN),
            default=math.inf,
        )
        for arm in arms
    ]

    seen = [Candidate(schedule) for schedule in cold]
    own = Examples.of([c.features for c in seen], [t if t < math.inf else None for t in cold_times])
    experience = Experience()
    training.study_relatives(stock, experience, task, RelativeCache(stock).nearest(task), trials)
    trained = Predictor(None, own, seen[0].features)
    borrowed = Predictor(experience.trees(), Examples.of([], []), seen[0].features)
    tried = {candidate.fingerprint for candidate in seen}
    unseen = {c: t for c, t in zip(sampled, times, strict=True) if c.fingerprint not in tried}
    row = [
        default,
        default / arms[0][-1],
        *reached,
        *(_rank_correlation(model, unseen) for model in (trained, borrowed)),
    ]
    _show(str(seed), row)
    return row


def _show(label: str, row: list[float]) -> None:
    cold, warm = (f"{count:.0f}" if count < math.inf else "never" for count in row[2:4])
    line = f"{label:6}{row[0]:10.2f}×{row[1]:12.2f}×{cold:>8}{warm:>16}{row[4]:18.2f}{row[5]:16.2f}"
    print(line, flush=True)


def _random_search(task: Task, trials: int, seed: int) -> list[Candidate]:
    """The default, then distinct samples of the rules."""
    space, rng = Space(task), random.Random(seed)
    found = {(default := space.default()).fingerprint: default}
    for _ in range(20 * trials):
        if len(found) < trials and (candidate := space.sample(rng)):
            found.setdefault(candidate.fingerprint, candidate)
    return list(found.values())


def search(task: Task, db: Registry, memo: Memo, trials: int, seed: int) -> list[Schedule]:
    def watch(update: Progress) -> None:
        if update.current.error:
            raise SystemExit(f"{task.name}: {update.current.error}")

    memo.asked = []
    Driver([task], db, Settings(lambda _: memo, trials, seed=seed), watch).run()
    return memo.asked


def _rank_correlation(model: Predictor, times: dict[Candidate, float]) -> float:
    if len(times) < 3:
        return math.nan
    predicted = model(np.array([candidate.features for candidate in times]))
    ranks = [np.argsort(np.argsort(values)) for values in (-predicted, list(times.values()))]
    return float(np.corrcoef(*ranks)[0, 1])


def _cost_of_proposing(count: int) -> None:
    print(f"\nproposing and scoring {count} candidates, without measuring them:")
    for size in (512, 8192):
        task = Task(f"dense(f32[128,{size}], const.f32[{size},{size}])")
        seconds = statistics.median(_propose(task, count, seed) for seed in range(3))
        tracemalloc.start()
        _propose(task, count, 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        weights = f"{4 * size * size >> 20} MB of weights"
        print(
            f"  {weights:>18}: {seconds / count * 1e3:5.1f} ms each, {peak / 2**20:.1f} MB at most"
        )


def _propose(task: Task, count: int, seed: int) -> float:
    with Registry(":memory:") as db:
        space = Space(task)
        resources = Resources(db, task.target, Settings(Measurer, count))
        started, default = time.perf_counter(), space.default()
        leaderboard = Leaderboard(space, resources, default.fingerprint)
        model = Predictor(None, leaderboard.examples(), default.features)
        evolution = Evolution(space, leaderboard, random.Random(seed))
        evolution.propose(count, model, [default], descend=False)
        return time.perf_counter() - started


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench search", description=__doc__)
    parser.add_argument(
        "--trials", type=int, default=256, help="random search's; the model gets half"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--minutes", type=float, default=8, help="skip a problem that would overrun"
    )
    parser.add_argument("--only", choices=PROBLEMS, action="append")
    args = parser.parse_args()
    if args.trials < 4 or args.seeds < 1:
        parser.error("give at least 4 trials and one seed")
    return args


if __name__ == "__main__":
    main()
