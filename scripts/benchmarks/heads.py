"""Mask R-CNN's heads beside PyTorch, each compiled once for any number of regions.

They are tuned at other sizes than most of those that are raced.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys

import numpy as np
import torch
import torch.nn.functional as F

import tuner
from registry import Registry, Workload, dispatch
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.output import duration
from tuner.reference.compare import mismatch

HEADS = {
    "dense": ("dense(f32[n,12544], const.f32[1024,12544])", F.linear),
    "convolution": (
        "conv2d(f32[n,256,14,14], const.f32[256,256,3,3], padding=1)",
        functools.partial(F.conv2d, padding=1),
    ),
    "transposed": (
        "conv2d_transpose(f32[n,256,14,14], const.f32[256,256,2,2], stride=2)",
        functools.partial(F.conv_transpose2d, stride=2),
    ),
}


def measure(name: str, db: Registry, args: argparse.Namespace) -> list[float]:
    spec, peer = HEADS[name]
    workload, rng = Workload.parse(spec), np.random.default_rng(0)
    if args.seconds:
        tuner.tune([workload], db, seconds=args.seconds, dims={"n": args.tuned}, progress=False)
    data, weights = workload.inputs
    w = rng.standard_normal(weights.shape, np.float32)
    with dispatch(db):
        kernel = tuner.compile(workload, constants={weights.name: w})

    ratios = []
    for n in (0, *args.asked):
        x = rng.standard_normal((n, *data.shape[1:]), np.float32)
        ours = functools.partial(kernel, x)
        theirs = functools.partial(peer, torch.from_numpy(x), torch.from_numpy(w))
        if fault := mismatch(ours(), theirs().numpy(), 1e-3):
            sys.exit(f"{name} differs from PyTorch at n={n}: {fault}")
        if n:
            times = race({"ours": ours, "theirs": theirs}, rounds=args.rounds)
            ratios.append(speedup(times["ours"], times["theirs"]))
            cells = (duration(statistics.median(turns)).rjust(10) for turns in times.values())
            print(name.ljust(12), str(n).rjust(5), *cells, f"{ratios[-1]:6.2f}", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench heads", description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    add_tuning_options(parser, seconds=45, rounds=3)
    parser.add_argument("--tuned", type=int, nargs="+", default=[1, 8, 48], metavar="N")
    parser.add_argument("--asked", type=int, nargs="+", default=[1, 13, 100, 357, 1000])
    args = parser.parse_args()

    print(describe_machine("torch"), f"{'n':>18} {'tunebook':>10} {'PyTorch':>10} speed", sep="\n")
    with registry_in_scratch(args) as (db, _), torch.inference_mode():
        means = {name: statistics.geometric_mean(measure(name, db, args)) for name in args.heads}
    print("Geometric means:", ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()))


if __name__ == "__main__":
    main()
