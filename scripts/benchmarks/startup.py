"""From the start of a process to its first result, and the memory of several such processes.

A saved model races ONNX Runtime on the ONNX file. Compiling from that file is timed too, with an
empty cache of code and with a full one. Files are in the page cache, and bytecode is compiled.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tuner
from registry import Target
from scripts.benchmarks import models_networks as networks
from scripts.benchmarks.race import describe_machine, require_same, speedup
from tuner.measure.race import take_turns

_PROCESSES = 4


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--before", help="another checkout, whose cold compile is timed too")
    parser.add_argument("--network", choices=("minilm", "resnet18"), help="default: both")
    args = parser.parse_args()
    print(describe_machine("onnxruntime"))
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    cases = {
        "minilm": (networks.minilm_file, networks.minilm_inputs(1, 32)),
        "resnet18": (networks.resnet18_file, {"image": image}),
    }
    for name in [args.network] if args.network else cases:
        file, feeds = cases[name]
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "feeds.npz"), **feeds)
            print(f"\n{name}, dynamic")
            _model(file(), Path(folder), args)


def _model(path: Path, folder: Path, args: argparse.Namespace) -> None:
    saved, cold = folder / "model.tunebook", {"TUNEBOOK_CACHE_MB": "0"}
    tuner.compile(tuner.load_onnx(path)).save(saved)
    ways = {
        "ONNX Runtime": ("onnxruntime", path, {}),
        "saved": ("saved", saved, {}),
        "compiled, warm": ("compile", path, {}),
        "compiled, cold": ("compile", path, cold),
    }
    if args.before:
        ways["before, cold"] = ("compile", path, cold | {"PYTHONPATH": args.before})

    def start(way: tuple[str, Path, dict[str, str]]) -> tuple[float, np.ndarray]:
        with _process(folder, *way) as (_, seconds):
            pass
        return seconds, np.load(folder / "feeds.npz.npy")

    turns = {name: functools.partial(start, way) for name, way in ways.items()}
    taken = take_turns(turns, args.rounds + 1)  # The first round fills the caches.
    require_same({name: [x for _, x in each] for name, each in taken.items()}, "ONNX Runtime")
    times = {name: [seconds for seconds, _ in each[1:]] for name, each in taken.items()}
    for name, each in times.items():
        ratio = speedup(times["ONNX Runtime"], each)
        print(f"  {name}: {statistics.median(each):.2f} s, {ratio:.2f} of ONNX Runtime's time")
    if args.before:
        print(f"  cold: {speedup(times['before, cold'], times['compiled, cold']):.2f} of before")

    for name in ("saved", "ONNX Runtime"):
        with contextlib.ExitStack() as stack:
            pids, totals = [], []
            for _ in range(_PROCESSES):
                pids.append(stack.enter_context(_process(folder, *ways[name]))[0])
                totals.append((sum(map(_megabytes, pids)), sum(_megabytes(n, saved) for n in pids)))
        (one, mapped), (every, all_mapped) = totals[0], totals[-1]
        print(f"  {name}: one process holds {one:.0f} MB, and {_PROCESSES} hold {every:.0f} MB")
        if mapped:
            print(f"    of which the file's pages are {mapped:.0f} MB and {all_mapped:.0f} MB")


@contextlib.contextmanager
def _process(
    folder: Path, engine: str, path: Path, settings: dict[str, str]
) -> Iterator[tuple[int, float]]:
    """Its id, and the seconds that it took to its first result."""
    script, threads = Path(__file__).with_name("startup_child.py"), str(Target.host().threads)
    command = [sys.executable, "-P", script, engine, path, folder / "feeds.npz", threads]
    bytecode = {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    started, pipes = time.monotonic(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | bytecode | settings, **pipes) as child:
        yield child.pid, float(child.stdout.readline()) - started


def _megabytes(pid: int, file: Path | None = None) -> float:
    """Its proportional set size, in which a page that n processes share counts 1/n."""
    maps = re.findall(
        r"(?ms)^[0-9a-f]+-([^\n]*)$.*?^Pss: +(\d+)", Path(f"/proc/{pid}/smaps").read_text()
    )
    return sum(int(size) for line, size in maps if not file or str(file) in line) / 1024


if __name__ == "__main__":
    main()
