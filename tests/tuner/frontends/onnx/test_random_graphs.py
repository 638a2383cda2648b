"""Random graphs, at fixed and dynamic sizes, against ONNX Runtime. `--long` runs 20,000."""

import collections
import contextlib
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tuner
from registry import TunebookError
from tests.tuner.frontends.onnx.random_graphs import Graph

onnxruntime = pytest.importorskip("onnxruntime")

BATCHES = 40


def by_onnx_runtime(model, inputs):
    """None if it refuses the graph or these sizes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with contextlib.suppress(Exception):
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def by_the_reference(model, inputs):
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))


def agree(graph, results, expected):
    if expected is None:
        return False
    largest = max(abs(v.array.astype("float64")).max(initial=1) for v in graph.values)
    for output, got, wanted in zip(graph.outputs, results, expected, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return False
        error = 0 if output.exact else 2e-5
        close = {"rtol": 10 * error, "atol": error * largest, "equal_nan": True}
        if not (np.allclose(got, wanted, **close) if output.real else (got == wanted).all()):
            return False
    return True


def check_seed(seed, path):
    """What became of each call. Where the two oracles differ, either will do."""
    graph = Graph(random.Random(seed))
    onnx.save(model := graph.model(), path)
    calls = [{x.name: x.array for x in graph.inputs}]
    calls += [graph.other_inputs() for _ in range(2 * bool(graph.sizes))]
    outcomes = []
    try:
        run = tuner.compile(tuner.load_onnx(path))
    except TunebookError as error:
        if "Fixing its dimensions may help" not in str(error):
            assert by_onnx_runtime(model, calls[0]) is None, f"seed {seed}: {error}"
            return ["invalid"]
        run, outcomes = None, ["needs fixed sizes"]
    for inputs in calls[: 3 if run else 1]:
        expected = by_onnx_runtime(model, inputs)
        try:
            used = {
                n: graph.sizes[n]
                for x in graph.inputs
                for n in graph.declared[x.name]
                if n in graph.sizes
            }
            results = list((run or tuner.compile(tuner.load_onnx(path, used)))(inputs).values())
        except TunebookError as error:
            # Each oracle lets some invalid sizes through, empty ones above all.
            second = expected and by_the_reference(model, inputs)
            valid = second and agree(graph, second, expected) and all(x.size for x in second)
            assert not valid, f"seed {seed}: {error}"
            outcomes.append("invalid")
            continue
        right = agree(graph, results, expected) or agree(
            graph, results, by_the_reference(model, inputs)
        )
        assert right or expected is None, f"seed {seed}:\n{onnx.printer.to_text(model)}"
        outcomes.append("right" if right else "no oracle")
    return outcomes


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.sampled
def test_random_graphs(batch, long, tmp_path, monkeypatch, record_property):
    monkeypatch.setenv("TUNEBOOK_CACHE_MB", "0")
    seeds = range(batch, 20_000 if long else 160, BATCHES)
    outcomes = collections.Counter(
        x for seed in seeds for x in check_seed(seed, tmp_path / "m.onnx")
    )
    record_property("outcomes", dict(outcomes))
    assert outcomes["right"] >= 0.75 * len(seeds)


# A read under a condition on a sum; sizes that only broadcasting allows.
@pytest.mark.parametrize("seed", [17998, 10306])
def test_rare_graphs(seed, tmp_path):
    assert "right" in check_seed(seed, tmp_path / "m.onnx")
