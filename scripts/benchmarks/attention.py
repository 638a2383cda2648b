"""Attention over long sequences, against PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import argparse
import statistics

import numpy as np
import onnx.parser
import torch

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.cli.output import duration
from tuner.runtime.device import ARENA_BYTES


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench attention", description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--width", type=int, default=64, help="of a head")
    parser.add_argument("--seconds", type=float, default=0, help="of tuning each; default: none")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(Target.host().threads)
    print(describe_machine("torch"))
    with torch.inference_mode():
        for causal in (False, True):
            _race([1, args.heads, args.length, args.width], causal, args)


def _race(shape: list[int], causal: bool, args: argparse.Namespace) -> None:
    text = f"""<ir_version: 10, opset_import: ["": 23]>
        attention (float{shape} q, float{shape} k, float{shape} v) => (float{shape} y) {{
            y = Attention <is_causal = {int(causal)}> (q, k, v)
        }}"""
    model = tuner.load_onnx(onnx.parser.parse_model(text))
    with Registry(":memory:") as db, dispatch(db):
        if args.seconds:
            tuner.tune(model, db, seconds=args.seconds, seed=0)
        run = tuner.compile(model)
    feeds = dict(
        zip("qkv", np.random.default_rng(0).standard_normal((3, *shape), np.float32), strict=True)
    )
    tensors, peer = list(map(torch.from_numpy, feeds.values())), torch.nn.functional
    calls = {
        "tunebook": lambda: run(feeds)["y"],
        "PyTorch": lambda: peer.scaled_dot_product_attention(*tensors, is_causal=causal).numpy(),
    }
    require_same({name: [call()] for name, call in calls.items()}, "PyTorch")
    times = race(calls, rounds=args.rounds, turn=0.3)
    ours, theirs = (duration(statistics.median(each)) for each in times.values())
    frame = run._executor.sized(run._entry.frame, dict.fromkeys(feeds, tuple(shape)))
    scratch = frame[ARENA_BYTES] / 1e6
    print(
        f"{'causal' if causal else 'full'} {shape}: {speedup(*times.values()):.2f}× PyTorch "
        f"({ours} against {theirs}), in {scratch:.1f} MB of scratch"
    )


if __name__ == "__main__":
    main()
