"""How many machines can one driver feed? A machine's time for a trial, over the driver's.

This machine plays both parts in turn, without Ray: the fleet's code runs as it does on a cluster,
with calls pickled both ways, and whatever is not spent inside the node is the driver's.
"""

from __future__ import annotations

import argparse
import pickle
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from registry import Registry, Target, Task
from scripts.benchmarks.race import describe_machine
from tuner.measure.fleet.fleet import Fleet
from tuner.measure.fleet.node import Node
from tuner.measure.measurer import Measurer
from tuner.search.driver import Driver
from tuner.search.fleet import spread
from tuner.search.settings import Settings

SIZES = (7, 13, 31)
PROBLEMS = {
    "small": "dense(f32[{n},256], const.f32[256,256])",
    "dense": "dense(f32[{n},768], const.f32[3072,768])",
    "conv2d": "conv2d(f32[{n},64,28,28], const.f32[64,64,3,3], padding=1)",
}


class Stopwatch:
    """A link to a node in this process, which counts the time spent there."""

    name, cores = "this machine", Target.host().threads

    def __init__(self) -> None:
        self.seconds, self._node = 0.0, Node()

    def call(self, method: str, /, *arguments: Any) -> Future[Any]:
        sent, started = pickle.dumps(arguments), time.perf_counter()
        answer = pickle.dumps(getattr(self._node, method)(*pickle.loads(sent)))
        self.seconds += time.perf_counter() - started
        future: Future[Any] = Future()
        future.set_result(pickle.loads(answer))
        return future

    def end(self) -> None:
        """The workers outlive each run."""


def main() -> None:
    args, link = _arguments(), Stopwatch()
    print(describe_machine("lightgbm"))
    _costs(link, ["dense(f32[8,64], const.f32[64,64])"], 24)  # Starts workers, loads LightGBM.
    print(f"\n{args.trials} trials at each of n = {SIZES[: args.sizes]}, into a SQLite file")
    print("driver ms/trial  machine ms/trial  machines fed  workload")
    for name in args.only or PROBLEMS:
        specs = [PROBLEMS[name].format(n=n) for n in SIZES[: args.sizes]]
        driver, machine = _costs(link, specs, args.trials)
        row = f"{driver * 1e3:15.1f}{machine * 1e3:18.1f}{machine / driver:14.1f}"
        print(f"{row}  {PROBLEMS[name].format(n='n')}", flush=True)


def _costs(link: Stopwatch, specs: list[str], trials: int) -> tuple[float, float]:
    """The driver's seconds for a trial, and the machine's."""
    new = [link]
    fleet = Fleet(lambda: [new.pop()] if new else [], ["cpu"])
    tasks, settings = spread(fleet, [*map(Task, specs)], "cpu", Settings(Measurer, trials))
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder) / "fleet.db") as db:
        link.seconds, started = 0.0, time.perf_counter()
        results = Driver(tasks, db, settings).run()
        elapsed = time.perf_counter() - started
    for result in results:
        if result.error:
            raise SystemExit(f"{result.task.name}: {result.error}")
    made = sum(result.new_trials for result in results)
    return (elapsed - link.seconds) / made, link.seconds / made


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench fleet", description=__doc__)
    parser.add_argument("--trials", type=int, default=128, help="for each workload")
    parser.add_argument("--sizes", type=int, choices=(1, 2, 3), default=2, help="of each problem")
    parser.add_argument("--only", choices=PROBLEMS, action="append")
    args = parser.parse_args()
    if args.trials < 1:
        parser.error("give at least one trial")
    return args


if __name__ == "__main__":
    main()
