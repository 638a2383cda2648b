"""Folds a batch norm into the convolution before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from registry.workload.scalar.dtypes import is_half
from tuner.graph.data import Data, as_array, as_view, dtype_of
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.norms import BatchNorm
from tuner.graph.operators.weighted import Conv
from tuner.graph.passes.uses import Uses, sources_of
from tuner.graph.sizes import fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View


def fold_batch_norms(graph: Graph) -> Graph:
    """norm(conv(x, w) + b)  ->  conv(x, w * scale) + shift"""
    uses, constants, replaced = Uses(graph), dict[str, Data](), dict[Node, list[Node]]()
    for conv in (x for x in graph.nodes if isinstance(x.operator, Conv)):
        norm = uses.only_reader(conv, BatchNorm)
        if not norm or not isinstance(norm.operator, BatchNorm) or len(norm.inputs) != 5:
            continue
        names = [*conv.inputs[1:2], *norm.inputs[1:], *conv.inputs[2:]]
        if len(names) < 5 or not all(name in graph.constants for name in names):
            continue
        w, *vectors = (graph.constants[name] for name in names)
        if any(vector.shape != w.shape[:1] for vector in vectors) or is_half(dtype_of(w)):
            continue
        made = [f"{norm.outputs[0]}\0{part}" for part in ("w", "b")]
        constants.update(zip(made, _folded(w, vectors, norm.operator.epsilon), strict=True))
        inputs, sources = (conv.inputs[0], *made), sources_of(conv, norm)
        replaced[conv] = [Node(conv.operator, inputs, norm.outputs, conv.name, sources)]
        replaced[norm] = []
    return graph.replacing(replaced, **constants)


def _folded(w: Data, statistics: Sequence[Data], epsilon: float) -> tuple[Data, Data]:
    """The weight and the bias. `statistics` are the norm's, and then any bias of `w`'s."""
    gamma, beta, mean, variance, *bias = (as_array(v).astype(np.float64) for v in statistics)
    scale, shape, dtype = gamma / np.sqrt(variance + epsilon), fixed(w.shape), dtype_of(w)
    column = scale.astype(dtype).reshape(-1, *[1] * (w.ndim - 1))
    scaled = derived(shape, dtype, [as_view(w).stored()], lambda x: x.reshape(shape) * column)
    return View.of(scaled), (beta + (sum(bias) - mean) * scale).astype(dtype)
