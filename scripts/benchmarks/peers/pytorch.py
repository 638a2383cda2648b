"""The operators of specs in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from registry.workload.spec import Call
from scripts.benchmarks.peers.fusion import fused
from tuner.cli.numpy_peer import bind, paddings


def variants(tree: Any, arrays: Sequence[np.ndarray]) -> list[Callable[[], Any]]:
    """Ways to run the tree. Call them in inference mode."""
    tensors = [torch.from_numpy(array) for array in arrays]
    trees = dict.fromkeys([tree, fused(tree, [array.shape for array in arrays])])
    return [bind(_in_place(each), _LIBRARY, tensors) for each in trees]


def reference(tree: Any, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], int]:
    """The outputs in 64 bits, and the operations in the products and convolutions."""
    wide = [torch.from_numpy(a.astype("f8" if a.dtype.kind == "f" else "i8")) for a in arrays]
    with FlopCounterMode(display=False) as counter:
        result = bind(tree, _LIBRARY, wide)()
    outputs = result if isinstance(result, tuple) else (result,)
    return [output.numpy() for output in outputs], counter.get_total_flops()


def _in_place(tree: Any) -> Any:
    """An activation may overwrite a result that nothing else reads."""
    if not isinstance(tree, Call):
        return tree
    first = tree.args[0]
    fresh = isinstance(first, Call) and first.name.startswith(("conv", "dense", "matmul"))
    name = f"{tree.name}_" if fresh and f"{tree.name}_" in _LIBRARY else tree.name
    return Call(name, tuple(map(_in_place, tree.args)))


def _first(x: torch.Tensor, layout: str) -> torch.Tensor:
    return x.movedim(-1, 1) if layout.endswith("C") else x


def _back(y: torch.Tensor, layout: str) -> torch.Tensor:
    return y.movedim(1, -1).contiguous() if layout.endswith("C") else y


def _padded(x: torch.Tensor, padding: Any, fill: float = 0) -> tuple[torch.Tensor, Any]:
    """PyTorch's operators pad both ends alike, so anything else is done first."""
    if isinstance(padding, int):
        return x, padding
    pads = paddings(padding, x.ndim - 2)
    if all(before == after for before, after in pads):
        return x, [before for before, _ in pads]
    return F.pad(x, [end for pair in reversed(pads) for end in pair], value=fill), 0


def _conv(function, x, w, stride, padding, dilation, groups, layout, bias=None):
    x, padding = _padded(_first(x, layout), padding)
    return _back(function(x, w, bias, stride, padding, dilation, groups), layout)


def _conv_transpose(x, w, stride, padding, extra, layout, bias=None):
    return _back(F.conv_transpose2d(_first(x, layout), w, bias, stride, padding, extra), layout)


def _pool(function, fill, x, kernel, stride, padding, layout):
    x, padding = _padded(_first(x, layout), padding, fill)
    return _back(function(x, kernel, stride or kernel, padding), layout)


def _attention(queries, keys, values, scale):
    # The fused kernel wants four axes, and keys with their features last.
    lead = (None,) * (4 - queries.ndim)
    keys = keys.transpose(-1, -2).contiguous()
    result = F.scaled_dot_product_attention(queries[lead], keys[lead], values[lead], scale=scale)
    return result[(0,) * len(lead)]


def _take(x, indices, axis):
    return x.flatten()[indices] if axis is None else x[(*[slice(None)] * (axis % x.ndim), indices)]


_LIBRARY: dict[str, Callable[..., Any]] = {
    "tuple": lambda *outputs: outputs,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "truediv": torch.div,
    "matmul": torch.matmul,
    "dense": F.linear,
    "einsum": torch.einsum,
    "attention": _attention,
    "conv1d": functools.partial(_conv, F.conv1d),
    "conv2d": functools.partial(_conv, F.conv2d),
    "conv3d": functools.partial(_conv, F.conv3d),
    "conv2d_transpose": _conv_transpose,
    "max_pool2d": functools.partial(_pool, F.max_pool2d, -torch.inf),
    "avg_pool2d": functools.partial(_pool, F.avg_pool2d, 0),
    "softmax": torch.softmax,
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    "relu": torch.relu,
    "relu_": torch.relu_,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "sigmoid_": torch.sigmoid_,
    "tanh": torch.tanh,
    "tanh_": torch.tanh_,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "clip": torch.clamp,
    "sum": torch.sum,
    "mean": torch.mean,
    "max": lambda x, axis, keepdims: torch.amax(x, () if axis is None else axis, keepdims),
    "transpose": lambda x, axes: x.permute(axes or tuple(range(x.ndim))[::-1]).contiguous(),
    "reshape": lambda x, shape: x.reshape(shape).clone(),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "take": _take,
}
