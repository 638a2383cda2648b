"""A kernel for each layer of a model. Equal layers are resolved and compiled once."""

from __future__ import annotations

from registry.target import Target
from registry.workload import Workload
from tuner.cpu.memory import Array
from tuner.graph.model import Layer, Model
from tuner.kernel.build import bound_arrays, build, checked_constants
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
            kernels.append(_with_weights(first[key], layer))
        else:
            first[key] = compile_workload(layer.workload, target, constants=layer.weights())
            kernels.append(first[key])
    return kernels


def _with_weights(kernel: Kernel | DynamicKernel, layer: Layer) -> Kernel | DynamicKernel:
    weights = layer.weights()
    if not isinstance(kernel, DynamicKernel):
        return build(kernel.schedule, weights, kernel.resolution)
    arrays = checked_constants(kernel.workload, weights)
    held: dict[tuple[str, str], Array] = {}
    variants = [v._replace(bound=bound_arrays(v.code, arrays, held)) for v in kernel._variants]
    return DynamicKernel(kernel._task, variants)
