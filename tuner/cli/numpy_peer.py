"""The operators of specs as one would write them in NumPy, to race kernels against."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from registry.workload import Workload
from registry.workload.scalar.dtypes import is_half
from registry.workload.spec import Call, Input, spec_calls
from tuner.runtime.memory import Array


def numpy_equivalent(workload: Workload, arrays: Sequence[Array]) -> Callable[[], Any] | None:
    """A function that computes the workload from these inputs, if NumPy can run its spec."""
    tree = read_calls(workload)
    return bind(tree, _LIBRARY, arrays) if tree and _is_in_numpy(tree) else None


def read_calls(workload: Workload) -> Any:
    """None unless the workload came from a spec."""
    if workload.spec is None or Workload.parse(workload.spec) != workload:
        return None
    return spec_calls(workload.spec)


def bind(
    tree: Any, library: Mapping[str, Callable[..., Any]], arrays: Sequence[Any]
) -> Callable[[], Any]:
    """A function that runs the tree. What depends only on constants is computed here, once."""
    if not isinstance(tree, Call):
        value = arrays[tree.position] if isinstance(tree, Input) else tree
        return lambda: value
    function, parts = library[tree.name], [bind(arg, library, arrays) for arg in tree.args]
    if not any(isinstance(arg, Call) and _varies(arg) for arg in tree.args):
        direct = functools.partial(function, *(part() for part in parts))
        return direct if _varies(tree) else bind(direct(), library, arrays)
    return lambda: function(*[part() for part in parts])


def _varies(tree: Any) -> bool:
    if isinstance(tree, Call):
        return any(map(_varies, tree.args))
    return isinstance(tree, Input) and not tree.constant


def _is_in_numpy(tree: Any) -> bool:
    return not isinstance(tree, Call) or (
        tree.name in _LIBRARY and all(map(_is_in_numpy, tree.args))
    )


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * rank


def paddings(padding: Any, rank: int) -> list[tuple[int, ...]]:
    """Before and after, for each spatial axis."""
    return [per_axis(ends, 2) for ends in per_axis(padding, rank)]


def _any_layout(function: Callable[..., Array]) -> Callable[..., Array]:
    """Take the layout as a last argument, for a function that wants channels first."""

    def call(x: Array, *args: Any) -> Array:
        if not args[-1].endswith("C"):
            return np.ascontiguousarray(function(x, *args[:-1]))
        result = function(np.moveaxis(x, -1, 1), *args[:-1])
        return np.ascontiguousarray(np.moveaxis(result, 1, -1))

    return call


def _windows(x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, fill: float) -> Array:
    """A view with the axes batch, channel, those of the output, and those of the window."""
    rank = x.ndim - 2
    pads, gaps = paddings(padding, rank), per_axis(dilation, rank)
    if any(map(any, pads)):
        x = np.pad(x, np.array([(0, 0), (0, 0), *pads]), constant_values=fill)
    spans = [(size - 1) * gap + 1 for size, gap in zip(per_axis(kernel, rank), gaps, strict=True)]
    steps = [slice(None, None, step) for step in (1, 1, *per_axis(stride, rank), *gaps)]
    view: Array = sliding_window_view(x, (1, 1, *spans)).squeeze((x.ndim, x.ndim + 1))
    return view[tuple(steps)]


def _conv(x: Array, w: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    rank, terms = x.ndim - 2, math.prod(w.shape[1:])
    windows = _windows(x, w.shape[2:], stride, padding, dilation, 0)
    outputs = windows.shape[2 : 2 + rank]
    columns = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
    columns = columns.reshape(len(x), groups, terms, math.prod(outputs))
    product = _matmul(w.reshape(groups, len(w) // groups, terms), columns)
    return product.reshape(len(x), len(w), *outputs)


def _conv_transpose(x: Array, w: Array, stride: Any, padding: Any, extra: Any) -> Array:
    (batch, channels, height, width), (down, across) = x.shape, per_axis(stride, 2)
    flat = _matmul(w.reshape(channels, -1).T, x.reshape(batch, channels, height * width))
    parts = flat.reshape(batch, *w.shape[1:], height, width)
    spans = (height - 1) * down + 1, (width - 1) * across + 1
    full = [n + k - 1 + e for n, k, e in zip(spans, w.shape[2:], per_axis(extra, 2), strict=True)]
    result = np.zeros((batch, w.shape[1], *full), flat.dtype)
    for i, j in np.ndindex(w.shape[2:]):
        result[..., i : i + spans[0] : down, j : j + spans[1] : across] += parts[:, :, i, j]
    (top, bottom), (left, right) = paddings(padding, 2)
    return result[..., top : full[0] - bottom, left : full[1] - right]


def _pool(x: Array, kernel: Any, stride: Any, padding: Any, *, average: bool) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    windows = _windows(x, kernel, stride or kernel, padding, 1, 0 if average else lowest)
    taps = [windows[..., i, j] for i, j in np.ndindex(windows.shape[-2:])]
    result: Array = functools.reduce(np.add if average else np.maximum, map(_widened, taps))
    return result / len(taps) if average else result


def _widened(x: Array) -> Array:
    if is_half(x.dtype.name):
        return x.astype(np.float32)
    return x.astype(np.int32) if x.itemsize == 1 else x


def _matmul(a: Array, b: Array) -> Array:
    product: Array = _widened(a) @ _widened(b)
    return product


def _softmax(x: Array, axis: int) -> Array:
    powers: Array = np.exp(x - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    return powers


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    axes = tuple(range(-weight.ndim, 0))
    centred: Array = x - x.mean(axes, keepdims=True)
    centred /= np.sqrt(np.square(centred).mean(axes, keepdims=True) + eps)
    centred *= weight
    centred += bias
    return centred


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    squares = np.square(x).mean(tuple(range(-weight.ndim, 0)), keepdims=True)
    result: Array = x / np.sqrt(squares + eps) * weight
    return result


def _attention(q: Array, k: Array, v: Array, mask: Any, causal: bool, scale: Any) -> Array:
    if q.shape[:-2] != k.shape[:-2]:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = _matmul(q, k.swapaxes(-1, -2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    return _matmul(_softmax(scores, -1), v)


def _pad(x: Array, widths: Any, mode: Any, value: float) -> Array:
    settings: dict[str, Any] = {"constant_values": value} if mode == "constant" else {}
    padded: Array = np.pad(x, widths, mode, **settings)
    return padded


def _gelu(x: Array) -> Array:
    # NumPy has no erf. SciPy comes with LightGBM.
    from scipy.special import erf  # type: ignore[import-untyped]

    result: Array = 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    return result


_LIBRARY: dict[str, Callable[..., Any]] = {
    "tuple": lambda *outputs: outputs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "matmul": _matmul,
    "dense": lambda x, w: _matmul(x, w.T),
    "einsum": lambda equation, *xs: np.einsum(equation, *map(_widened, xs), optimize=True),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _any_layout(_conv)),
    "conv2d_transpose": _any_layout(_conv_transpose),
    "max_pool2d": _any_layout(functools.partial(_pool, average=False)),
    "avg_pool2d": _any_layout(functools.partial(_pool, average=True)),
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "attention": _attention,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "log": np.log,
    "tanh": np.tanh,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "clip": np.clip,
    "sum": lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims),
    "mean": lambda x, axis, keepdims: x.mean(axis, keepdims=keepdims),
    "max": lambda x, axis, keepdims: x.max(axis, keepdims=keepdims),
    "min": lambda x, axis, keepdims: x.min(axis, keepdims=keepdims),
    "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims=keepdims),
    "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims=keepdims),
    "concat": np.concatenate,
    "pad": _pad,
    # A kernel returns a new array, where NumPy would return a view.
    "transpose": lambda x, axes: x.transpose(axes).copy(),
    "reshape": lambda x, shape: x.reshape(shape).copy(),
    "cast": lambda x, dtype: x.astype(dtype),
    "take": np.take,
}
