"""What the benchmarks share: the race itself, and a description of the machine that ran it."""

from __future__ import annotations

import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from registry import Target
from tuner.backends.cpu.backend import CpuBackend
from tuner.cli.commands.bench_model import TOLERANCE
from tuner.measure.race import race, speedup
from tuner.reference.compare import mismatch

__all__ = ["describe_machine", "race", "require_same", "speedup"]


def describe_machine(*packages: str) -> str:
    """The CPU, the target, and the versions of these packages."""
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    versions = [f"{name} {metadata.version(name)}" for name in ("llvmlite", "numpy", *packages)]
    return (
        f"{model[1] if model else platform.machine()} ({Target.host()})\n"
        f"Python {platform.python_version()}, compiler {CpuBackend.compiler}, {', '.join(versions)}"
    )


def require_same(results: Mapping[str, Sequence[np.ndarray]], judge: str) -> None:
    """End the run unless every contestant's outputs are those of `judge`."""
    for name, outputs in results.items():
        if fault := mismatch(list(outputs), results[judge], TOLERANCE):
            raise SystemExit(f"error: {name} differs from {judge}: {fault}")
