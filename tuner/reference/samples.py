"""Made-up inputs on which a right kernel matches the reference and a wrong one does not.

`float32` values are odd multiples of a power of two, centred on zero. Sums of them, and of their
products, are then exact in any order, so cancellation cannot make a right kernel look wrong. And
since such a sum grows only as the root of its length, a few dropped terms still show.

That also hides a loss of precision, so a would-be leader is probed with other data as well.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from registry.errors import ArgumentError, TuningError
from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, limits, promote
from registry.workload.scalar.expr import Expr, Load, Op, loads
from registry.workload.scalar.index import Index, as_index
from tuner.reference.interpreter import Array, evaluate, nodes_of

Probe: TypeAlias = Literal["realistic", "badly scaled"]

# Beyond this many terms, products of 8-bit values no longer add up exactly in float32.
_LONG_SUM = 2**15
_MAY_LEAVE_RANGE = frozenset({"log", "sqrt", "exp", "div", "mod", "floordiv", "checked"})


class _Style(NamedTuple):
    positive: bool
    scale: float


# In order of preference: logarithms and roots need positive values, and exponentials small ones.
_STYLES = [_Style(positive, scale) for scale in (1, 2**-4, 2**-10) for positive in (False, True)]


def sample_inputs(workload: Workload, seed: int = 0) -> list[Array]:
    """An array for each input, the same for the same seed, that gives finite results if any do."""
    if workload.dims:
        raise ArgumentError(f"bind the dimensions of '{workload.name}' before sampling its inputs")
    return _draw(workload, seed, _style(workload, seed))


def probe_inputs(workload: Workload, probe: Probe, seed: int = 0) -> list[Array]:
    """As `sample_inputs`, but floats use every digit.

    Realistic ones are normal, and weights keep a product near 1. Badly scaled ones span seven
    decades in their first half, and in their second differ little from a large mean.
    """
    style, rng = _style(workload, seed), np.random.default_rng(seed % 2**64)
    arrays = _draw(workload, seed, style)
    for position, tensor in enumerate(workload.inputs):
        if not is_float(tensor.dtype):
            continue
        shape = arrays[position].shape
        values = rng.standard_normal(math.prod(shape), promote(tensor.dtype, "float32"))  # type: ignore[call-overload]
        half = values.size // 2
        if probe == "badly scaled":
            values[:half] *= np.exp2(rng.random(half, np.float32) * 24 - 12)
            values[half:] += 1000
        elif tensor.constant:
            values /= math.sqrt(max(math.prod(shape[1:]), 1))
        values *= style.scale
        arrays[position] = (np.abs(values) if style.positive else values).reshape(shape)
        arrays[position] = arrays[position].astype(tensor.dtype, copy=False)
    return arrays


@functools.lru_cache(maxsize=32)
def _style(workload: Workload, seed: int) -> _Style:
    if not any(node.op in _MAY_LEAVE_RANGE for node in _operations(workload)):
        return _STYLES[0]
    finite: dict[_Style, float] = {}
    for style in _STYLES:
        inputs = _draw(workload, seed, style)
        try:
            finite[style] = _finite_share(workload, evaluate(workload, inputs))
        except ArgumentError:
            continue
        if finite[style] == 1:
            return style
    if not finite:
        raise TuningError(
            f"cannot make up inputs that keep the indices of '{workload.name}' in range; "
            "supply sample inputs"
        )
    return max(finite, key=finite.__getitem__)


def _draw(workload: Workload, seed: int, style: _Style) -> list[Array]:
    rng = np.random.default_rng(seed % 2**64)
    sums = [s for s in workload.stages if s.reducer == "sum"]
    longest = max((math.prod(_sizes(s)[len(s.shape) :]) for s in sums), default=0)
    index_limits = _index_limits(workload)
    arrays = []
    for tensor in workload.inputs:
        count = math.prod(_sizes(tensor))
        if is_float(tensor.dtype) and tensor.dtype != "float64":
            values = _on_grid(rng, count, 4 if longest > _LONG_SUM else 8, style)
            values = values.astype(tensor.dtype, copy=False)
        elif is_float(tensor.dtype):
            values = rng.uniform(0 if style.positive else -style.scale, style.scale, count)
        else:
            values = _integers(rng, count, tensor.dtype, index_limits.get(tensor), style)
        arrays.append(values.reshape(_sizes(tensor)))
    return arrays


def _on_grid(rng: np.random.Generator, count: int, bits: int, style: _Style) -> Array:
    raw = rng.bit_generator.random_raw(-(-count // 8))
    levels = raw.view(np.uint8 if style.positive else np.int8)[:count]
    levels >>= 8 - bits + style.positive
    values = levels.astype(np.float32)
    values += 0.5
    values *= style.scale / 2 ** (bits - 1)
    return values


def _integers(
    rng: np.random.Generator, count: int, dtype: str, index_limit: int | None, style: _Style
) -> Array:
    least, most = limits(dtype)
    if index_limit is not None:
        low, high = 0 if style.positive else -index_limit, index_limit - 1
    else:
        # Every value of a byte matters to dot-product instructions. Wider types stay far from
        # wrapping, since they may go on into floats.
        reach = 255 if ITEM_BYTES[dtype] == 1 else 1000
        low, high = 1 if style.positive else -reach, reach
    low, high = int(max(low * style.scale, least)), int(min(high * style.scale, most))
    if style.positive and index_limit is None:
        low, high = 1, max(high, 1)
    return rng.integers(low, max(low, high), count, np.dtype(dtype), endpoint=True)


def _index_limits(workload: Workload) -> dict[Tensor, int]:
    """For each input that a checked index depends on, the smallest extent that it indexes."""
    found: dict[Tensor, int] = {}
    for node in _operations(workload):
        if node.op == "checked" and isinstance(extent := node.args[1], Index):
            for tensor in _inputs_behind(node.args[0]):
                found[tensor] = min(extent.const, found.get(tensor, extent.const))
    return found


def _inputs_behind(node: Expr) -> set[Tensor]:
    seen: set[Tensor] = set()
    pending: list[Load] = loads(node)
    while pending:
        tensor = pending.pop().source
        if tensor not in seen and tensor.body is not None:
            pending += loads(tensor.body)
        seen.add(tensor)
    return {tensor for tensor in seen if tensor.body is None}


def _operations(workload: Workload) -> Iterator[Op]:
    return (node for node in nodes_of(workload) if isinstance(node, Op))


def _finite_share(workload: Workload, outputs: list[Array]) -> float:
    """Of the output that has least, once rounded to its own type."""
    with np.errstate(over="ignore"):
        rounded = [a.astype(t.dtype) for a, t in zip(outputs, workload.outputs, strict=True)]
    return min((float(np.isfinite(array).mean()) for array in rounded if array.size), default=1)


def _sizes(tensor: Tensor) -> list[int]:
    return [as_index(extent).const for extent in tensor.extents]
