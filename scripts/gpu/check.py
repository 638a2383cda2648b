"""Check the CUDA back end on this machine's GPU, tune kernels and models, and race PyTorch.

Each part runs in a process of its own, so a crash or a hang costs only that part. The exit status
is 1 if a result is wrong or a part fails. A missed aim is only reported.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from registry import Registry, Target, TunebookError
from registry.target.gpu import local_gpu
from scripts.gpu.peers import torch_has_gpu
from scripts.gpu.results import missing_for_models
from tuner.backends.choice import backend_for
from tuner.backends.trust import trust


class Part(NamedTuple):
    """A part that times something has the GPU to itself, and a `share` of the time."""

    title: str
    function: str
    share: float = 0


# The riskiest come first.
PARTS = {
    "recovery": Part("Tuning survives an illegal address", "results:check_recovery"),
    "results": Part("Random schedules at odd sizes", "results:check_schedules"),
    "sizes": Part("Dynamic sizes and integers", "results:check_dynamic_sizes"),
    "arrays": Part("Each library's arrays, streams and captures", "arrays:check_arrays"),
    "models": Part("Models, sessions and saved models", "results:check_models"),
    "own": Part("Users' own kernels in pycuda and Triton", "results:check_own_kernels"),
    "calls": Part("What a call costs", "arrays:time_calls", 0.03),
    "products": Part("Large products beside cuBLAS", "kernels:race_products", 0.27),
    "suite": Part("The suite beside PyTorch", "kernels:race_suite", 0.3),
    "networks": Part("Networks at batch 1 beside PyTorch", "networks:race_networks", 0.35),
    "blocks": Part("AutoBind beside a fixed 1,024 threads", "kernels:compare_block_sizes", 0.05),
}
_CHECKING_SHARE = 0.3  # Of the time, at most.


class Run:
    """One part's process. What it prints goes to a file, and stays there whatever happens."""

    def __init__(self, name: str, seconds: float, args: argparse.Namespace) -> None:
        self.name, self._deadline = name, time.monotonic() + seconds
        self._log = args.out / f"{name}.part"
        options = ["--inside", name, "--seconds", str(seconds), "--seed", str(args.seed)]
        options += ["--db", str(args.db), "--out", str(args.out), *["--tiny"] * args.tiny]
        with self._log.open("w") as log:
            command = [sys.executable, "-u", "-P", "-m", __spec__.name, *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)

    def finish(self) -> tuple[bool, str]:
        """Whether it passed, and its output."""
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
            ending = f"FAILED with the status {status}\n" if status else ""
        except subprocess.TimeoutExpired:
            ending = "FAILED: it ran out of time\n"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        text = self._log.read_text(errors="replace") + ending
        self._log.unlink()
        return not ending, text


def run_parts(args: argparse.Namespace, heading: str) -> list[str]:
    """Returns those that failed."""
    started, failed = time.monotonic(), []
    timed = [name for name in args.parts if PARTS[name].share]
    with (args.out / "results.txt").open("a", buffering=1) as results:

        def report(text: str) -> None:
            print(text, flush=True)
            print(text, file=results)

        def finish(run: Run) -> None:
            passed, text = run.finish()
            failed.extend([run.name] * (not passed))
            report(f"== {PARTS[run.name].title} (by {time.monotonic() - started:.0f} s)\n{text}")

        report(heading)
        allowed = args.seconds * (_CHECKING_SHARE if timed else 1)
        for run in [Run(name, allowed, args) for name in args.parts if name not in timed]:
            finish(run)
        for n, name in enumerate(timed):
            left = args.seconds - (time.monotonic() - started)
            finish(
                Run(name, left * PARTS[name].share / sum(PARTS[x].share for x in timed[n:]), args)
            )
        verdict = f"FAILED: {', '.join(failed)}" if failed else "All checks passed"
        report(f"{verdict}, in {time.monotonic() - started:.0f} s.")
    return failed


def _was_thorough(args: argparse.Namespace) -> bool:
    """Whether every part that checks results ran in full, and so `torch.compile` did."""
    has_all = all(part.share or name in args.parts for name, part in PARTS.items())
    return has_all and not args.tiny and not missing_for_models() and torch_has_gpu()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="as the first option: no GPU")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and budgets")
    parser.add_argument("--seconds", type=float, default=450, help="for all of it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a folder for results")
    parser.add_argument("--db", help="the registry to tune into; by default gpu.db in that folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.deadline = time.monotonic() + args.seconds
    try:
        target = Target.parse("cuda")
        if args.inside:
            pkgutil.resolve_name(f"scripts.gpu.{PARTS[args.inside].function}")(target, args)
            return 0
        backend_for(target).require_measurable(target)
        args.out.mkdir(parents=True, exist_ok=True)
        args.db = args.db or args.out / "gpu.db"
        Registry(args.db).close()
    except (TunebookError, OSError) as error:
        sys.exit(f"error: {error}")
    heading = f"{local_gpu().name}, '{target}'\n"
    heading += "This is the stand-in driver: its times are made up.\n" * target.emulated
    failed = run_parts(args, heading)
    if not failed and _was_thorough(args):
        trust(target)
        print("From now on, torch.compile trusts this kind of GPU.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
