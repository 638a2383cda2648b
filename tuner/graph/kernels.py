"""A kernel for each layer of a model. Equal layers are resolved and compiled once."""

from __future__ import annotations

from registry.target import Target
from registry.workload import Workload
from tuner.graph.model import Layer, Model
from tuner.kernel.compile import build_for_target, compile as compile_workload
from tuner.kernel.dynamic import DynamicKernel
from tuner.kernel.kernel import Kernel


def kernels_for(model: Model, target: Target | str) -> list[Kernel | DynamicKernel]:
    """Only one layer's weights are in memory unpacked at a time."""
    kernels = []
    first: dict[tuple[Workload, tuple[str, ...]], Kernel | DynamicKernel] = {}
    for layer in model.layers:
        key = (layer.workload, layer.workload.dims)
        if key in first:
            kernels.append(_with_weights(first[key], layer))
        else:
            first[key] = compile_workload(layer.workload, target, constants=layer.weights())
            kernels.append(first[key])
    return kernels


def _with_weights(kernel: Kernel | DynamicKernel, layer: Layer) -> Kernel | DynamicKernel:
    if isinstance(kernel, DynamicKernel):
        return kernel.with_constants(layer.weights())
    return build_for_target(kernel.schedule, layer.weights(), kernel.resolution)
