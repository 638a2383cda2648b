"""The graph's two kinds of source beside its inputs: weights, and buffers under another shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from registry.workload import Tensor, Workload
from registry.workload.canonical import rebuilt
from registry.workload.index import Extent
from registry.workload.validate import valid_dtype, valid_shape
from tuner.cpu.memory import Array
from tuner.graph.sizes import fixed


@dataclass(frozen=True, eq=False, repr=False)
class Weight(Tensor):
    """A constant that is read or computed at each request, so that no model holds a copy."""

    read: Callable[[], Array] = field(kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class Alias(Tensor):
    """The memory of `of` in another shape. That is free between kernels, so none spans it."""

    of: Tensor = field(kw_only=True)


def weight(shape: Sequence[Extent], dtype: object, read: Callable[[], Array]) -> Weight:
    return Weight("", valid_shape(shape), valid_dtype(dtype), True, read=read)


def weight_of(array: Array) -> Weight:
    return weight(array.shape, array.dtype.name, lambda: array)


def alias(tensor: Tensor, shape: Sequence[Extent]) -> Tensor:
    if tensor.constant:
        return weight(shape, tensor.dtype, lambda: value_of(tensor).reshape(fixed(shape)))
    return Alias("", valid_shape(shape), tensor.dtype, of=storage(tensor))


def storage(tensor: Tensor) -> Tensor:
    return tensor.of if isinstance(tensor, Alias) else tensor


def value_of(tensor: Tensor) -> Array:
    """Compute a tensor that depends on weights alone."""
    if isinstance(tensor, Weight):
        return tensor.read()
    from tuner.measure.reference import evaluate

    workload, sources = extract([t for t in producers_first([tensor]) if t.body is not None])
    (result,) = evaluate(workload, [value_of(source) for source in sources])
    with np.errstate(over="ignore"):
        return np.asarray(result).astype(tensor.dtype)


def producers_first(roots: Iterable[Tensor]) -> list[Tensor]:
    """Everything that `roots` need, through aliases too, each after what it reads."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            needs = (tensor.of,) if isinstance(tensor, Alias) else tensor.producers
            stack.extend((need, False) for need in reversed(needs))
    return order


def extract(stages: Sequence[Tensor]) -> tuple[Workload, list[Tensor]]:
    """The workload of these stages, whose last is its output, and the tensors that it reads."""
    inside = set(stages)
    sources = list(dict.fromkeys(p for s in stages for p in s.producers if p not in inside))
    copies = {
        source: Tensor(f"x{n}", source.shape, source.dtype, isinstance(source, Weight))
        for n, source in enumerate(sources)
    }
    for stage in stages:
        assert stage.body is not None
        copies[stage] = rebuilt(stage, stage.name, stage.body, copies, {})
    return Workload([copies[source] for source in sources], [copies[stages[-1]]]), sources
