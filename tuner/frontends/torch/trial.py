"""Compares a graph's first result with PyTorch's, on a GPU whose kind has never been checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tuner.frontends.torch.site import like

# As shares of an output's largest value. Even in float32, PyTorch's convolutions keep only 11 bits.
_FLOAT32, _HALF, _LOWERED = 0.01, 0.05, 0.25


def repeatably(call: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Any:
    """The random numbers that it draws are there to be drawn again."""
    devices = {x.device for x in args if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.random.fork_rng(list(devices)):
        return call(args)


def agrees(module: fx.GraphModule, precision: str | None, got: Any, expected: Any) -> bool:
    dtypes = {getattr(like(node), "dtype", None) for node in module.graph.nodes}
    in_halves = not dtypes.isdisjoint((torch.float16, torch.bfloat16))
    tolerance = _LOWERED if precision else _HALF if in_halves else _FLOAT32
    pairs = zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True)
    return all(_is_close(a, b, tolerance) for a, b in pairs if isinstance(b, torch.Tensor))


def _is_close(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.numel() or expected.layout is not torch.strided:
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        # Rounding may decide a near tie the other way.
        return int((got != expected).sum()) <= tolerance * expected.numel()
    scale = float(expected.abs().nan_to_num(0, 0).max())
    return torch.allclose(got, expected, 0, tolerance * scale, equal_nan=True)
