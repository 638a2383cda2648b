"""Three networks in int8 and in bfloat16, against ONNX Runtime and OpenVINO at that precision.

int8 races on one quantised file. bfloat16 is `precision="bfloat16"` on the float32 file, against
OpenVINO as it comes. An error is the root mean square distance from the float32 model's result,
relative to that result. The images are made up; MiniLM is dynamic, and runs twelve random shapes.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks import models_networks as networks, quantized_files as files, traffic
from scripts.benchmarks.options import add_model_options
from scripts.benchmarks.peers import openvino
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench_model import layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.reference.compare import relative_error


class Network(NamedTuple):
    single: Callable[[], Path]
    quantized: Callable[[], Path]
    is_text: bool = False


NETWORKS = {
    "resnet18": Network(
        networks.resnet18_file, lambda: files.static("resnet18", networks.resnet18_file)
    ),
    "mobilenet": Network(
        networks.mobilenet_file, lambda: files.static("mobilenet", networks.mobilenet_file)
    ),
    "minilm": Network(networks.minilm_file, lambda: networks.minilm_file("model_quantized"), True),
}


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime", "openvino"))
    with tempfile.TemporaryDirectory() as folder, Registry(args.db or Path(folder, "all.db")) as db:
        for precision in args.precision or ("int8", "bfloat16"):
            print(f"\n{precision}")
            gains = [_race(name, precision, db, args) for name in args.networks or NETWORKS]
            print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}× the faster peer")


def _race(name: str, precision: str, db: Registry, args: argparse.Namespace) -> float:
    network, threads, from_file = NETWORKS[name], Target.host().threads, precision == "int8"
    path, dims = (
        (network.quantized if from_file else network.single)(),
        {} if network.is_text else {"batch": 1},
    )
    model = tuner.load_onnx(path, dims, None if from_file else precision)
    if args.seconds:
        samples = traffic.SAMPLES if network.is_text else None
        tuner.tune(model, db, seconds=args.seconds, dims=samples, seed=0)
    with dispatch(db):
        run = tuner.compile(model)
    engines = {
        "tunebook": lambda feeds: list(run(feeds).values()),
        "OpenVINO": openvino.compiled(
            path, threads, as_it_comes=True, fixed=[1, 3, 224, 224] if dims else None
        ),
    }
    if from_file:
        engines["ONNX Runtime"] = functools.partial(onnx_runtime(path, threads).run, None)
    else:
        single = tuner.compile(tuner.load_onnx(path, dims))
        engines["our float32"] = lambda feeds: list(single(feeds).values())

    stream, exact = _inputs(network), onnx_runtime(network.single(), threads)
    expected = _results(functools.partial(exact.run, None), stream)
    errors = {
        who: relative_error(_results(call, stream), expected) for who, call in engines.items()
    }
    calls = {who: functools.partial(_results, call, stream) for who, call in engines.items()}
    times = race(calls, rounds=args.rounds, turn=0.2)
    ours = times.pop("tunebook")
    gains = {who: speedup(ours, theirs) for who, theirs in times.items()}
    cells = [f"{gain:.2f}× {who} (error {errors[who]:.2g})" for who, gain in gains.items()]
    each = duration(statistics.median(ours) / len(stream))
    print(f"{name}: {each}, error {errors['tunebook']:.2g}; {', '.join(cells)}", flush=True)
    if args.layers:
        print_layers(layer_rows(run, stream[0], args.rounds))
    return min(gain for who, gain in gains.items() if who != "our float32")


def _inputs(network: Network) -> list[dict[str, np.ndarray]]:
    if not network.is_text:
        return [{"image": image[None]} for image in files.images(12, seed=2)]
    least, most = (1, traffic.LENGTHS[0]), (traffic.MOST_BATCH, traffic.LENGTHS[1])
    shapes = np.random.default_rng(0).integers(least, most, (12, 2), endpoint=True)
    return [networks.minilm_inputs(*shape) for shape in shapes]


def _results(call: Callable[[Any], Any], stream: Sequence[Any]) -> list[np.ndarray]:
    return [call(feeds)[0] for feeds in stream]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench precisions", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=NETWORKS)
    parser.add_argument("--precision", action="append", choices=("int8", "bfloat16"))
    parser.add_argument("--seconds", type=float, default=180, help="a model's; 0 only reads --db")
    add_model_options(parser)
    return parser.parse_args()


if __name__ == "__main__":
    main()
