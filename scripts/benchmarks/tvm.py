"""Tune a dense layer and a convolution with TVM MetaSchedule and with tunebook, and compare.

Each tuner's time counts from the launch of its process. Their kernels are then raced in alternating
rounds. --python is an interpreter that has TVM and not PyTorch: see peers/metaschedule.py.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from registry import Record, Registry, Task
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Count, Names
from tuner.cli.commands.bench import ready_to_call
from tuner.measure.race import race, speedup, take_turns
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


def main(
    python: Annotated[str, typer.Option(envvar="TUNEBOOK_TVM_PYTHON")],
    only: Names = tuple(PROBLEMS),
    trials: Count = 256,
) -> None:
    if not (found := shutil.which(python)):
        raise typer.BadParameter(f"there is no interpreter {python!r}")
    for spec, shape in harness.chosen(only, PROBLEMS).values():
        with tempfile.TemporaryDirectory() as folder:
            _compare(spec, shape, trials, os.path.abspath(found), Path(folder))


def _compare(spec: str, shape: str, budget: int, python: str, folder: Path) -> None:
    task, path, log = Task(spec), folder / "records.db", folder / "tvm.log"
    launched = time.time()
    command = [sys.executable, "-m", "tuner", "tune", spec, "--db", str(path), "--quiet"]
    command += ["--trials", str(budget), "--seed", "1"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    our_seconds = time.time() - launched
    with Registry(path) as db:
        trials = [record for record in db.find(retired=True) if record.original is None]
        best = db.best(task)
    assert best is not None

    command = [python, str(PEER), str(budget), str(task.target.threads), *shape.split()]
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
    notes = {"tunebook": f"after {our_seconds:.0f} s", "TVM": f"after {their_seconds:.0f} s"}
    harness.report(spec, {"tunebook": ours, "TVM": theirs}, notes)
    print(f"  {rates[0] / rates[1]:.1f}× the trials a second of TVM {report['tvm']}")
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
