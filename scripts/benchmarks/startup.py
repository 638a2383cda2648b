"""From the start of a process to its first result, and the memory of several such processes.

A saved model races ONNX Runtime on the ONNX file. Compiling from that file is timed too, with an
empty cache of code and with a full one. Files are in the page cache, and bytecode is compiled.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tuner
from registry import Target
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import files, inputs
from scripts.benchmarks.harness import Count, Names
from tuner.measure.race import take_turns

NETWORKS = {
    "minilm": (files.minilm, inputs.random_tokens(1, 32)),
    "resnet18": (files.resnet18, inputs.noise("image", (1, 3, 224, 224))[0]),
}
_PROCESSES = 4


def main(only: Names = tuple(NETWORKS), rounds: Count = 9) -> None:
    for name, (file, feeds) in harness.chosen(only, NETWORKS).items():
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "feeds.npz"), **feeds)
            _model(name, file(), Path(folder), rounds)


def _model(name: str, path: Path, folder: Path, rounds: int) -> None:
    tuner.compile(tuner.load_onnx(path)).save(saved := folder / "model.tunebook")
    ways = {
        "saved": ("saved", saved, {}),
        "ONNX Runtime": ("onnxruntime", path, {}),
        "compiling with a warm cache": ("compile", path, {}),
        "compiling with a cold one": ("compile", path, {"TUNEBOOK_CACHE_MB": "0"}),
    }

    def start(way: tuple[str, Path, dict[str, str]]) -> tuple[float, np.ndarray]:
        with _process(folder, *way) as (_, seconds):
            pass
        return seconds, np.load(folder / "feeds.npz.npy")

    turns = {who: functools.partial(start, way) for who, way in ways.items()}
    taken = take_turns(turns, rounds + 1)  # The first round fills the caches.
    harness.require_same({who: [x for _, x in each] for who, each in taken.items()}, "ONNX Runtime")
    harness.report(f"{name}, saved", {who: [x for x, _ in each[1:]] for who, each in taken.items()})
    for who in ("saved", "ONNX Runtime"):
        with contextlib.ExitStack() as stack:
            pids = [stack.enter_context(_process(folder, *ways[who]))[0] for _ in range(_PROCESSES)]
            print(f"  {who}: {_PROCESSES} processes hold {sum(map(_megabytes, pids)):.0f} MB")


@contextlib.contextmanager
def _process(
    folder: Path, engine: str, path: Path, settings: dict[str, str]
) -> Iterator[tuple[int, float]]:
    """Its id, and the seconds that it took to its first result."""
    script = Path(__file__).with_name("children") / "first_result.py"
    threads = str(Target.host().threads)
    command = [sys.executable, "-P", script, engine, path, folder / "feeds.npz", threads]
    bytecode = {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    started, pipes = time.monotonic(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | bytecode | settings, **pipes) as child:
        yield child.pid, float(child.stdout.readline()) - started


def _megabytes(pid: int) -> float:
    """Its proportional set size, in which a page that n processes share counts 1/n."""
    sizes = re.findall(r"(?m)^Pss: +(\d+)", Path(f"/proc/{pid}/smaps").read_text())
    return sum(map(int, sizes)) / 1024
