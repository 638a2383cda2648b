"""Whole networks in three precisions, against ONNX Runtime and OpenVINO at the same one.

int8 races on one quantised file. bfloat16 is `precision="bfloat16"` on the float32 file, against
OpenVINO as it comes. An error is the root mean square distance from the float32 model's result,
relative to that result. The inputs are made up, and the text networks are dynamic.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks.networks import FAMILIAR
from scripts.benchmarks.options import add_model_options, registry_in_scratch
from scripts.benchmarks.peers import openvino
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from scripts.benchmarks.unseen_networks import UNSEEN
from tuner.cli.commands.bench_model import layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.reference.compare import relative_error

NETWORKS = FAMILIAR | UNSEEN
_PRECISIONS = ("float32", "bfloat16", "int8")


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime", "openvino"))
    with registry_in_scratch(args) as (db, _):
        for precision in args.precision or _PRECISIONS:
            print(f"\n{precision}")
            names = args.networks or (UNSEEN if args.unseen else FAMILIAR)
            gains = [_race(name, precision, db, args) for name in names]
            print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}× the faster peer")


def _race(name: str, precision: str, db: Registry, args: argparse.Namespace) -> float:
    network, threads = NETWORKS[name], Target.host().threads
    path, stream = (
        (network.quantized if precision == "int8" else network.single)(),
        network.stream(),
    )
    model = tuner.load_onnx(path, network.fixed, precision if precision == "bfloat16" else None)
    if args.seconds:
        tuner.tune(model, db, seconds=args.seconds, dims=network.samples, seed=0)
    with dispatch(db):
        run = tuner.compile(model)
    shape = None if network.samples else list(next(iter(stream[0].values())).shape)
    engines = {
        "tunebook": lambda feeds: list(run(feeds).values()),
        "OpenVINO": openvino.compiled(path, threads, precision != "float32", shape),
    }
    if precision != "bfloat16":
        engines["ONNX Runtime"] = functools.partial(onnx_runtime(path, threads).run, None)

    results = {who: _results(call, stream) for who, call in engines.items()}
    if precision == "float32":
        require_same(results, "ONNX Runtime")
    expected = _results(
        functools.partial(onnx_runtime(network.single(), threads).run, None), stream
    )
    errors = {who: relative_error(found, expected) for who, found in results.items()}
    calls = {who: functools.partial(_results, call, stream) for who, call in engines.items()}
    times = race(calls, rounds=args.rounds, turn=0.2)
    ours = times.pop("tunebook")
    gains = {who: speedup(ours, theirs) for who, theirs in times.items()}
    cells = [f"{gain:.2f}× {who} (error {errors[who]:.2g})" for who, gain in gains.items()]
    each = duration(statistics.median(ours) / len(stream))
    print(f"{name}: {each}, error {errors['tunebook']:.2g}; {', '.join(cells)}", flush=True)
    if args.layers:
        print_layers(layer_rows(run, stream[0], args.rounds))
    return min(gains.values())


def _results(call: Callable[[Any], Any], stream: Sequence[Any]) -> list[np.ndarray]:
    return [call(feeds)[0] for feeds in stream]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench precisions", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=NETWORKS)
    parser.add_argument("--precision", action="append", choices=_PRECISIONS)
    parser.add_argument("--unseen", action="store_true", help=f"race {', '.join(UNSEEN)}")
    add_model_options(parser, seconds=180)
    return parser.parse_args()


if __name__ == "__main__":
    main()
