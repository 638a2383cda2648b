"""Rewrites a spec's calls to use the fused operators that libraries offer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.workload.spec import Call, Input


def fused(tree: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    """A bias becomes the last argument of its product, and attention becomes one call."""
    if not isinstance(tree, Call):
        return tree
    tree = Call(tree.name, tuple(fused(arg, shapes) for arg in tree.args))
    match tree:
        case Call("add", (Call() as product, Input(position) as bias)) | Call(
            "add", (Input(position) as bias, Call() as product)
        ) if shapes[position] == _bias_shape(product, shapes):
            return Call(product.name, (*product.args, Call("reshape", (bias, (-1,)))))
        case Call("matmul", (Call("softmax", (scores, -1)), values)):
            match scores:
                case Call("matmul", (queries, keys)):
                    return Call("attention", (queries, keys, values, 1.0))
                case Call("mul", (Call("matmul", (queries, keys)), float() as scale)):
                    return Call("attention", (queries, keys, values, scale))
                case Call("truediv", (Call("matmul", (queries, keys)), int() | float() as by)):
                    return Call("attention", (queries, keys, values, 1 / by))
    return tree


def _bias_shape(product: Call, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    match product:
        case Call("dense", (_, Input(position))):
            return shapes[position][:1]
        case Call(name, (_, Input(position), *_, str() as layout)) if name.startswith("conv"):
            weight = shapes[position]
            channels = weight[1 if name == "conv2d_transpose" else 0]
            return (channels,) if layout.endswith("C") else (channels, *[1] * (len(weight) - 2))
    return None
