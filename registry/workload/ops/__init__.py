"""Common operators, written in `te`, with the meanings of NumPy and `torch.nn.functional`.

Text specs can call all of `__all__`, and what `spec.add_operator` has added.
"""

from registry.workload.ops.attending import attention
from registry.workload.ops.joining import concat, pad
from registry.workload.ops.movement import reshape, take, transpose
from registry.workload.ops.norms import layer_norm, rms_norm
from registry.workload.ops.pointwise import (
    cast,
    clip,
    exp,
    gelu,
    log,
    relu,
    sigmoid,
    silu,
    sqrt,
    tanh,
    tf32,
)
from registry.workload.ops.products import dense, einsum, matmul
from registry.workload.ops.reductions import argmax, argmin, max, mean, min, softmax, sum
from registry.workload.ops.windows import (
    avg_pool2d,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    max_pool2d,
)

__all__ = [
    "argmax",
    "argmin",
    "attention",
    "avg_pool2d",
    "cast",
    "clip",
    "concat",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "dense",
    "einsum",
    "exp",
    "gelu",
    "layer_norm",
    "log",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "min",
    "pad",
    "relu",
    "reshape",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "sum",
    "take",
    "tanh",
    "tf32",
    "transpose",
]
