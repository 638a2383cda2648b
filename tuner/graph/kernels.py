"""A kernel for each layer of a model. Equal layers are resolved and compiled once."""

from __future__ import annotations

from registry.target import Target
from registry.workload import Workload
from tuner.graph.model import Model
from tuner.kernel.compile import compile as compile_workload
from tuner.kernel.dynamic import DynamicKernel
from tuner.kernel.kernel import Kernel


def kernels_for(model: Model, target: Target | str) -> list[Kernel | DynamicKernel]:
    """Only one layer's weights are in memory unpacked at a time."""
    kernels = []
    first: dict[tuple[Workload, tuple[str, ...]], Kernel | DynamicKernel] = {}
    for layer in model.layers:
        key = (layer.workload, layer.workload.dims)
        if key in first:
            kernels.append(first[key].with_constants(layer.weights()))
        else:
            first[key] = compile_workload(layer.workload, target, constants=layer.weights())
            kernels.append(first[key])
    return kernels
