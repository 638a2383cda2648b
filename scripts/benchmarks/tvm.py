"""Tune a dense layer and a convolution with TVM MetaSchedule and with tunebook, and compare.

Each tuner's time counts from the launch of its process. Their kernels are then raced in alternating
rounds. TVM needs an environment of its own: see peers/metaschedule.py.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from registry import Record, Registry, Task
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench import ready_to_call
from tuner.cli.output import duration
from tuner.measure.race import take_turns
from tuner.reference.samples import sample_inputs

# The spec, and the peer's arguments for the same computation.
PROBLEMS = {
    "dense": ("dense(f32[128,768], const.f32[3072,768])", "dense 128 3072 768"),
    "conv2d": (
        "conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1)",
        "conv2d 1 64 56 56 64 3 1",
    ),
}
PEER = Path(__file__).resolve().parent / "peers" / "metaschedule.py"


def main() -> None:
    args = _arguments()
    print(describe_machine())
    for name in args.only or PROBLEMS:
        with tempfile.TemporaryDirectory() as folder:
            _compare(name, args, Path(folder))


def _compare(name: str, args: argparse.Namespace, folder: Path) -> None:
    spec, shape = PROBLEMS[name]
    task, path, log = Task(spec), folder / "records.db", folder / "tvm.log"
    budget = ["--trials", str(args.trials)]
    launched = time.time()
    command = [sys.executable, "-m", "tuner", "tune", spec, "--db", str(path), "--quiet", *budget]
    subprocess.run([*command, "--seed", "1"], check=True, stdout=subprocess.DEVNULL)
    our_seconds = time.time() - launched
    with Registry(path) as db:
        trials = [record for record in db.find(retired=True) if record.original is None]
        best = db.best(task)
    assert best is not None

    command = [args.python, str(PEER), *shape.split(), *budget, "--const-weights", "--serve"]
    command += ["--threads", str(task.target.threads)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = time.time()
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stderr=errors, cwd=folder, **pipes) as tvm,
    ):
        report = next((json.loads(line) for line in tvm.stdout if line.startswith("{")), None)
        if report is None or not report["correct"]:
            sys.exit(f"TVM failed:\n{report or log.read_text()[-2000:]}")

        def time_theirs() -> float:
            print(file=tvm.stdin, flush=True)
            seconds = float(tvm.stdout.readline())
            _wait_until_idle(tvm.pid)
            return seconds

        ours, theirs = _race(task, best, time_theirs)
        leaders = (r for r in _leaders(trials) if speedup(*_race(task, r, time_theirs)) >= 1)
        passed = next(leaders, None)

    their_seconds = report["finished_at"] - started
    rates = len(trials) / our_seconds, report["trials"] / their_seconds
    print(f"\n{spec}, {args.trials} trials")
    for who, seconds, rate, turns in (
        ("tunebook", our_seconds, rates[0], ours),
        (f"TVM {report['tvm']}", their_seconds, rates[1], theirs),
    ):
        kernel = duration(statistics.median(turns))
        print(f"  {who:18} {seconds:6.1f} s {rate:6.2f} trials/s   kernel {kernel}")
    print(
        f"  {rates[0] / rates[1]:.1f}× the trials a second, {speedup(ours, theirs):.2f}× the speed"
    )
    if passed is None:
        print("  TVM's speed was not reached")
    else:
        after, trial = passed.created.timestamp() - launched, trials.index(passed) + 1
        share = after / their_seconds
        print(f"  TVM's speed reached by trial {trial}, in {after:.1f} s: {share:.1%} of its time")


def _wait_until_idle(pid: int) -> None:
    """TVM's threads go on spinning after a call, for as long as a count of yields takes."""
    ticks = None
    for _ in range(50):
        before, ticks = (
            ticks,
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13],
        )
        if ticks == before:
            return
        time.sleep(0.1)


def _leaders(trials: list[Record]) -> list[Record]:
    """Each trial that was the best so far when it was made."""
    leaders: list[Record] = []
    for record in trials:
        if record.score and (not leaders or record.score < leaders[-1].score):
            leaders.append(record)
    return leaders


def _race(
    task: Task, record: Record, time_theirs: Callable[[], float]
) -> tuple[list[float], list[float]]:
    _, call = ready_to_call(task, sample_inputs(task.workload), schedule=record.schedule)
    turns = {"ours": lambda: race({"": call}, rounds=1)[""][0], "theirs": time_theirs}
    times = take_turns(turns, 7)
    return times["ours"], times["theirs"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench tvm", description=__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--only", choices=PROBLEMS, action="append")
    parser.add_argument(
        "--python",
        default=os.environ.get("TUNEBOOK_TVM_PYTHON"),
        help="an interpreter that has TVM and not PyTorch (default: $TUNEBOOK_TVM_PYTHON)",
    )
    args = parser.parse_args()
    if not args.python or not (found := shutil.which(args.python)):
        parser.error(f"name TVM's interpreter with --python. To make one, see the top of {PEER}")
    args.python = os.path.abspath(found)
    return args


if __name__ == "__main__":
    main()
