"""From a functional ATen graph to a model."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch.utils import _pytree as pytree

from registry.errors import ArgumentError
from tuner.frontends.torch.fallback import PyTorch, for_kernels, for_pytorch
from tuner.frontends.torch.site import like
from tuner.frontends.torch.translate import Boundary, Signature, Translation
from tuner.graph.assemble import model_of
from tuner.graph.graph import Graph
from tuner.graph.model import Model
from tuner.graph.wishes import Wishes

_KEPT_WHOLE = (
    # Taken apart, these would be slower, or other workloads than an ONNX file gives.
    "_safe_softmax _scaled_dot_product_flash_attention_for_cpu _unsafe_index elu hardsigmoid "  # noqa: SIM905
    "hardswish hardtanh leaky_relu mish select_scatter silu softplus upsample_bilinear2d "
    "upsample_nearest2d "
    # These would no longer check their operands, or would give other values.
    "binary_cross_entropy index_add index_copy index_fill max_unpool2d max_unpool3d mvlgamma "
    "upsample_linear1d upsample_trilinear3d".split()
)


class Imported(NamedTuple):
    """`inputs` and `outputs` say how the model's arrays stand for PyTorch's values."""

    model: Model
    inputs: Mapping[str, Boundary]
    outputs: Mapping[str, Boundary]
    target: str


def without_ours(decompositions: Mapping[Any, Any]) -> dict[Any, Any]:
    """Of PyTorch's table that leads to its core operators."""
    return {
        op: how
        for op, how in decompositions.items()
        if op.overloadpacket.__name__ not in _KEPT_WHOLE
    }


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Those that `torch.compile`'s graphs are traced with."""
    return without_ours(core_aten_decompositions())


def imported(
    name: str,
    module: fx.GraphModule,
    signature: Signature,
    wishes: Wishes,
) -> Imported:
    values = (like(node) for node in (*signature.inputs.values(), *signature.weights))
    on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
    translation = Translation(module, signature, target := "cuda" if on_gpu else "cpu")
    graph = Graph(
        name,
        translation.types,
        dict(translation.data),
        tuple(translation.nodes),
        {name: x.name for name, x in translation.outputs.items()},
        initial=signature.initial,
        fallback=PyTorch(translation, functools.partial(_whole, module, translation)),
    )
    return Imported(model_of(wishes.of(graph)), translation.inputs, translation.outputs, target)


def _whole(module: fx.GraphModule, translation: Translation, inputs: Mapping[str, Any]) -> Any:
    signature = translation.signature
    if signature.in_memory_order:
        # The caller has the graph's own arguments and runs it with those, so it gets the reason.
        raise ArgumentError(str(sys.exception()))
    given = {
        signature.inputs[name]: for_pytorch(inputs[name], x)
        for name, x in translation.inputs.items()
    }
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(initial_env={**signature.weights, **given}, enable_io_processing=False)
    found = {name: interpreter.env[node] for name, node in signature.outputs.items()}
    # A model's outputs share no memory with its inputs, its weights or each other.
    found = pytree.tree_map_only(torch.Tensor, torch.clone, found)
    return {name: for_kernels(found[name], x) for name, x in translation.outputs.items()}
