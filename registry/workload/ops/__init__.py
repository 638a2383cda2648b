"""Common operators, written in `te`, with the meanings of NumPy and `torch.nn.functional`.

`__all__` is also the vocabulary of text specs.
"""

from registry.workload.ops.movement import reshape, take, transpose
from registry.workload.ops.pointwise import cast, clip, exp, gelu, relu, sigmoid, sqrt, tanh
from registry.workload.ops.products import dense, einsum, matmul
from registry.workload.ops.reductions import layer_norm, max, mean, softmax, sum
from registry.workload.ops.windows import (
    avg_pool2d,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    max_pool2d,
)

__all__ = [
    "avg_pool2d",
    "cast",
    "clip",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "dense",
    "einsum",
    "exp",
    "gelu",
    "layer_norm",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "sqrt",
    "sum",
    "take",
    "tanh",
    "transpose",
]
