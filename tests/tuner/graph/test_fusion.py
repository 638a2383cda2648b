"""Fusion goes by how stages read, whatever they are called."""

import random

import pytest

import tuner
from registry.workload import te
from registry.workload.canonical import rebuilt
from tuner.graph import assume
from tuner.graph.data import as_view
from tuner.graph.operators import indexing, products, reductions, resizing, scatters, windows
from tuner.graph.operators.weighted import Conv
from tuner.graph.passes.partition import partition
from tuner.graph.patterns import Pattern, pattern_of
from tuner.graph.tensors import Alias, producers_first
from tuner.graph.view import View

X = View.of(te.placeholder((2, 4, 6, 6)))
AROUND = [0, 0, 1, 2, 0, 0, 2, 1]
HALVES = windows.Sliding((2, 2), (2, 2))
CASES = {
    Pattern.COPY: [
        lambda: View.of(X.transpose([0, 2, 3, 1]).tensor()),
        lambda: indexing.Pad().define(X, AROUND),
        lambda: indexing.Pad("reflect").define(X, AROUND),
    ],
    Pattern.ELEMENTWISE: [
        lambda: indexing.Triangle().define(X),
        lambda: indexing.Take(1).define(X, View.of(te.placeholder((3,), "int64"))),
    ],
    Pattern.JOIN: [lambda: indexing.concat([X, X], 1)],
    Pattern.RESAMPLE: [
        lambda: resizing.Resize("nearest", axes=(2,)).define(X, sizes=[12]),
        lambda: resizing.Resize("linear", axes=(2,)).define(X, sizes=[9]),
    ],
    Pattern.REDUCTION: [lambda: reductions.total(X.reshape([2, 4, 6, 3, 2]), [4])],
    Pattern.WINDOW: [
        lambda: windows.Pool("max", HALVES).define(X),
        lambda: Conv(window=HALVES, groups=4).define(X, View.of(te.placeholder((4, 1, 2, 2)))),
    ],
    Pattern.MATRIX_PRODUCT: [lambda: products.matmul(X, View.of(te.placeholder((6, 3))))],
    Pattern.BATCHED_PRODUCT: [lambda: products.matmul(X, X)],
    Pattern.SEQUENTIAL: [lambda: scatters.updated(X, X, lambda at: at)],
}


@pytest.mark.parametrize("pattern", Pattern)
def test_operators_show_their_patterns(pattern):
    with assume.recording("node"):
        assert {pattern_of(as_view(build()).base) for build in CASES[pattern]} == {pattern}


def renamed(outputs, name):
    copies = {}
    for x in producers_first(outputs):
        if isinstance(x, Alias):
            copies[x] = Alias("", x.shape, x.dtype, of=copies[x.of])
        else:
            copies[x] = x if x.body is None else rebuilt(x, name, x.body, copies, {})
    return copies


@pytest.mark.parametrize("name", ["stage", "matmul", "pad"])
def test_renaming_every_stage_changes_no_group(name, tmp_path):
    onnx = pytest.importorskip("onnx")
    from tests.tuner.frontends.onnx.networks import encoder, residual
    from tests.tuner.frontends.onnx.random_graphs import Graph

    paths = [residual(tmp_path / "residual.onnx"), encoder(tmp_path / "encoder.onnx")]
    for seed in range(20):
        paths.append(tmp_path / f"{seed}.onnx")
        onnx.save(Graph(random.Random(seed)).model(), paths[-1])
    for path in paths:
        outputs = list(tuner.load_onnx(path).wiring.outputs.values())
        copies = renamed(outputs, name)
        groups = [[copies[stage] for stage in group] for group in partition(outputs)]
        assert partition([copies[x] for x in outputs]) == groups, path.name
