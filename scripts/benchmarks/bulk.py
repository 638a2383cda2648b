"""Bulk tuning at scale: resuming after kills, and the cost of a workload as the registry fills.

The workloads are small, so that the driver's own time and memory are what shows.
"""

from __future__ import annotations

import argparse
import itertools
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tuner
from registry import Record, Registry
from scripts.benchmarks.race import describe_machine
from tuner.search.fingerprint import fingerprint
from tuner.search.result import Progress

FAMILIES = (
    "dense(f32[{0},{1}], const.f32[{2},{1}])",
    "relu(dense(f32[{0},{1}], const.f32[{2},{1}]))",
    "matmul(f32[{0},{1}], f32[{1},{2}])",
)
BLOCKS = 10


def main() -> int:
    args = _arguments()
    print(describe_machine("sqlalchemy"))
    with tempfile.TemporaryDirectory() as folder:
        sound = not args.resumed or _kill_and_resume(Path(folder), args.resumed, args.trials)
        if args.filled:
            sound &= _fill(Path(folder), args.filled, args.fill_trials)
    return int(not sound)


def _specs(count: int) -> list[str]:
    """Distinct, and in random order, so that late ones are no larger than early ones."""
    grid = list(itertools.product(FAMILIES, range(8, 40), range(16, 48), range(24, 56)))
    return [family.format(*sizes) for family, *sizes in random.Random(0).sample(grid, count)]


def _trials(db: Registry) -> list[Record]:
    return [record for record in db.find(retired=True) if record.original is None]


def _kill_and_resume(folder: Path, count: int, trials: int) -> bool:
    specs, path, budget = _specs(count), folder / "resumed.db", count * trials
    (listing := folder / "workloads.txt").write_text("\n".join(specs))
    command = [sys.executable, "-m", "tuner", "tune", str(listing), "--db", str(path), "--quiet"]
    command += ["--trials", str(trials)]
    print(f"\n{count} workloads, {trials} trials each")
    started = time.monotonic()
    with Registry(path) as db:
        for thirds, number in enumerate((signal.SIGKILL, signal.SIGTERM), 1):
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
                while driver.poll() is None and len(_trials(db)) < budget * thirds // 3:
                    time.sleep(0.25)
                driver.send_signal(number)
            print(f"  {number.name} with {len(_trials(db))} trials stored", flush=True)
        status = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        seconds = time.monotonic() - started
        made, served = _trials(db), sum(db.best(spec) is not None for spec in specs)
    repeats = len(made) - len({(r.workload_hash, fingerprint(r.schedule)) for r in made})
    print(
        f"  ended with status {status} after {seconds:.0f} s: {len(made)} of {budget} trials, "
        f"{repeats} tried twice, {served} workloads served"
    )
    started = time.monotonic()
    subprocess.run(command, stdout=subprocess.DEVNULL)
    print(f"  the same command again: {time.monotonic() - started:.1f} s")
    return (status, len(made), repeats, served) == (0, budget, 0, count)


def _fill(folder: Path, count: int, trials: int) -> bool:
    print(f"\n{count} workloads, {trials} trials each; medians for one workload")
    print("  workloads   time  driver's CPU  driver's memory")
    costs: list[tuple[float, float]] = []
    last, done = (time.monotonic(), time.process_time()), 0

    def note(update: Progress) -> None:
        nonlocal last, done
        if update.current.stop is None:
            return
        now, done = (time.monotonic(), time.process_time()), done + 1
        costs.append((now[0] - last[0], now[1] - last[1]))
        last = now
        if done % max(count // BLOCKS, 1) == 0:
            wall, cpu = (statistics.median(column) * 1e3 for column in zip(*costs, strict=True))
            print(f"  {done:9}{wall:4.0f} ms{cpu:11.0f} ms{_resident_mb():14.0f} MB", flush=True)
            costs.clear()

    results = tuner.tune(_specs(count), folder / "filled.db", trials=trials, seed=0, progress=note)
    for result in results:
        if result.error:
            print(f"  {result.task.name} failed: {result.error}")
    return not any(result.error for result in results)


def _resident_mb() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench bulk", description=__doc__)
    parser.add_argument("--resumed", type=int, default=200, help="workloads in the killed run")
    parser.add_argument("--trials", type=int, default=4, help="for each of those")
    parser.add_argument("--filled", type=int, default=2000, help="workloads in the long run")
    parser.add_argument("--fill-trials", type=int, default=2, help="for each of those")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
