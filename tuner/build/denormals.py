"""Takes the stray denormals among a product's weights and biases for zero.

Weight decay leaves them in trained models, and Intel's cores spend about 150 cycles on each
multiplication by one. Two dozen among a layer's 200,000 cost it a third of its speed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from registry.workload import Tensor, Workload
from registry.workload.scalar.expr import Op
from tuner.graph.model import Model
from tuner.graph.tensors import Weight
from tuner.runtime.memory import Array

_TINY = np.finfo(np.float32).tiny
_DWARFING = 2.0**-60  # Beside a weight this large, a denormal is far below any rounding error.
_CHUNK = 1 << 16  # Elements, which stay in the cache while they are looked at


def weight_reader(model: Model, keys: Mapping[Weight, str]) -> Callable[[str], Array]:
    """From a key to the values that kernels get."""
    by_key = {key: x for x, key in keys.items()}
    exact = {
        source
        for layer in model.layers
        for own, source in zip(layer.workload.inputs, layer.sources, strict=True)
        if isinstance(source, Weight) and not _is_only_summed(own, layer.workload)
    }

    def read(key: str) -> Array:
        values = by_key[key].read()
        return values if by_key[key] in exact else _flushed(values)

    return read


def _is_only_summed(x: Tensor, workload: Workload) -> bool:
    """Whether it is read only inside sums, or as a bias of one."""

    def sums(stage: Tensor) -> bool:
        adds = isinstance(stage.body, Op) and stage.body.op == "add"
        return stage.reducer == "sum" or (adds and any(p.reducer == "sum" for p in stage.producers))

    return x.dtype == "float32" and all(sums(s) for s in workload.stages if x in s.producers)


def _flushed(values: Array) -> Array:
    bits = values.ravel("K").view(np.uint32)
    # Without its sign, and less one, a denormal is below 2**24 - 1, and a zero wraps around.
    least = (((bits[n : n + _CHUNK] << 1) - 1).min() for n in range(0, bits.size, _CHUNK))
    if all(each >= (1 << 24) - 1 for each in least):
        return values
    sizes = np.abs(values)
    return np.where(sizes < _TINY, np.float32(0), values) if sizes.max() > _DWARFING else values
