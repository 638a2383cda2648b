"""An 8-bit dense layer beside our own float32 one and ONNX Runtime's MatMulInteger."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tuner
from registry import Registry, Target, Workload, dispatch
from registry.target.instructions import available
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.output import duration


def matmul_integer(x: np.ndarray, w: np.ndarray) -> Callable[[], list[np.ndarray]]:
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(np.ascontiguousarray(w.T), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = Target.host().threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return functools.partial(session.run, ["y"], {"x": x})


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench int8", description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[128, 3072, 768], metavar="M N K")
    parser.add_argument("--trials", type=int, default=256)
    args = parser.parse_args()
    (m, n, k), rng = args.shape, np.random.default_rng(0)
    x, w = rng.integers(0, 256, (m, k), np.uint8), rng.integers(-128, 128, (n, k), np.int8)
    exact = x.astype(np.int64) @ w.T.astype(np.int64)

    workloads = [
        Workload.parse(f"dense({a}[{m},{k}], const.{b}[{n},{k}])")
        for a, b in (("u8", "i8"), ("f32", "f32"))
    ]
    contestants = {}
    with Registry(":memory:") as db, dispatch(db):
        tuner.tune(workloads, db, trials=args.trials, seed=0, progress=False)
        for name, workload in zip(("int8", "float32"), workloads, strict=True):
            data, weights = (
                a.astype(t.dtype) for a, t in zip((x, w), workload.inputs, strict=True)
            )
            kernel = tuner.compile(workload, constants={"x1": weights})
            contestants[name] = functools.partial(kernel, data)
    if not np.array_equal(contestants["int8"](), exact):
        sys.exit("the int8 kernel is not exact")
    contestants["MatMulInteger"] = matmul_integer(x, w)
    wrong = np.mean(contestants["MatMulInteger"]()[0] != exact)

    print(describe_machine("onnxruntime"))
    print("Instructions:", ", ".join(each.name for each in available(Target.host())) or "none")
    times = race(contestants, rounds=15)
    for name, turns in times.items():
        ratio = speedup(times["int8"], turns)
        print(f"{name:14} {duration(statistics.median(turns)):>10}   int8 is {ratio:.2f}× as fast")
    print(f"{wrong:.0%} of MatMulInteger's results are inexact.")


if __name__ == "__main__":
    main()
