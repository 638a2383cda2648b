"""Whole networks in three precisions, against ONNX Runtime and OpenVINO at the same one.

int8 races on one quantised file. bfloat16 is `precision="bfloat16"` on the float32 file, against
OpenVINO as it comes. An error is the root mean square distance from the float32 model's result,
relative to that result. The inputs are made up, and the text networks are dynamic.
"""

from __future__ import annotations

import statistics
from pathlib import Path

import tuner
from registry import Registry
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import FAMILIAR, UNSEEN, Network, inputs
from scripts.benchmarks.harness import Count, Db, Names, Seconds
from scripts.benchmarks.peers import onnx_runtime, openvino
from tuner.reference.compare import relative_error

_PRECISIONS = ("float32", "bfloat16", "int8")


def main(
    only: Names = tuple(UNSEEN),
    precisions: Names = _PRECISIONS,
    seconds: Seconds = 45,
    db: Db = ":memory:",
    rounds: Count = 7,
) -> None:
    networks = harness.chosen(only, FAMILIAR | UNSEEN)
    with Registry(db) as records:
        for precision in harness.chosen(precisions, dict.fromkeys(_PRECISIONS)):
            print(f"\n{precision}")
            gains = [_race(*each, precision, records, seconds, rounds) for each in networks.items()]
            print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}× the faster peer")


def _race(
    name: str, network: Network, precision: str, db: Registry, seconds: float, rounds: int
) -> float:
    path, stream = _int8_file(network) if precision == "int8" else network.file(), network.inputs()
    model = tuner.load_onnx(path, network.fixed, precision if precision == "bfloat16" else None)
    shape = None if network.tuned_at else list(next(iter(stream[0].values())).shape)
    engines = {
        "tunebook": harness.tuned(model, db, seconds, dims=network.tuned_at),
        "OpenVINO": openvino.engine(path, precision != "float32", shape),
    }
    if precision != "bfloat16":
        engines["ONNX Runtime"] = onnx_runtime.engine(path)
    results = {who: harness.arrays(list(map(x, stream))) for who, x in engines.items()}
    if precision == "float32":
        harness.require_same(results, "ONNX Runtime")
    exact = harness.arrays(list(map(onnx_runtime.engine(network.file()), stream)))
    errors = {who: f"error {relative_error(x, exact):.2g}" for who, x in results.items()}
    return min(harness.report(name, harness.timed(engines, stream, rounds, 0.2), errors).values())


def _int8_file(network: Network) -> Path:
    if network.int8_file:
        return network.int8_file()
    if network.is_transformer:
        return onnx_runtime.dynamic_int8(network.file())
    return onnx_runtime.static_int8(network.file().stem, network.file(), inputs.pictures(32, 1))
