"""Matrix products and their generalisation, each as one reduction stage."""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import check_inner, check_rank, check_tensors, shown
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, broadcast_shape, define, stretched

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def dense(x: Tensor, w: Tensor) -> Tensor:
    """`x @ w.T`, for `x` of shape [..., K] and `w` of shape [N, K]."""
    check_tensors("dense", x=x, w=w)
    check_rank("dense", "w", w, "NK")
    if not x.shape:
        raise WorkloadError("dense: x must have at least one axis")
    hint = "the weight is [outputs, inputs], and matmul takes it the other way round"
    check_inner("dense", x, w, x.shape[-1], w.shape[1], hint)
    k = te.reduce_axis(w.shape[1], "k")
    rows = len(x.shape) - 1
    return define(
        (*x.shape[:-1], w.shape[0]),
        lambda *axes: te.sum(x[*axes[:-1], k] * w[axes[-1], k], k),
        "dense",
        [*_batch_names(rows - 1), *["i"][:rows], "j"],
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`: leading axes broadcast, and either operand may be a vector."""
    check_tensors("matmul", a=a, b=b)
    if not a.shape or not b.shape:
        raise WorkloadError("matmul: an operand has no axes; multiply by a scalar with *")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    hint = "it multiplies [M, K] by [K, N], and dense takes the second as [N, K]"
    check_inner("matmul", a, b, a.shape[-1], b.shape[-2:][0], hint)
    batch = broadcast_shape("matmul's leading axes", a.shape[:-2], b.shape[:-2])
    k = te.reduce_axis(a.shape[-1], "k")

    def element(*axes: Value) -> Value:
        outer, inner = axes[: len(batch)], axes[len(batch) :]
        left = a[*stretched(a.shape[:-2], outer, batch), *inner[: len(rows)], k]
        right = b[*stretched(b.shape[:-2], outer, batch), k, *inner[len(rows) :]]
        return te.sum(left * right, k)

    names = _batch_names(len(batch)) + ["i"] * len(rows) + ["j"] * len(columns)
    return define((*batch, *rows, *columns), element, "matmul", names)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """As `numpy.einsum`, in one stage however many operands there are."""
    check_tensors("einsum", **{f"operand {n}": x for n, x in enumerate(operands, 1)})
    inputs, output = _labels(equation, operands)
    sizes: dict[str, Extent] = {}
    for labels, operand in zip(inputs, operands, strict=True):
        own = dict(zip(labels, operand.shape, strict=True))
        for label, size in zip(labels, operand.shape, strict=True):
            known = size if sizes.get(label, 1) == 1 else sizes[label]
            if size not in (1, known) or size != own[label]:
                raise WorkloadError(
                    f"einsum: axis '{label}' has the sizes {size} and "
                    f"{own[label] if size == known or size == 1 else known} in '{equation}'"
                )
            sizes[label] = known
    summed = {label: te.reduce_axis(n, label) for label, n in sizes.items() if label not in output}

    def element(*spatial: Value) -> Value:
        axes = summed | dict(zip(output, spatial, strict=True))

        def indices(labels: list[str], x: Tensor) -> tuple[Operand, ...]:
            return stretched(x.shape, [axes[a] for a in labels], [sizes[a] for a in labels])

        factors = [x[indices(labels, x)] for labels, x in zip(inputs, operands, strict=True)]
        if len(factors) == 1 and not summed:
            return factors[0]
        return te.sum(functools.reduce(operator.mul, factors), list(summed.values()))

    return define([sizes[label] for label in output], element, "einsum", output)


def _labels(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[list[str]], list[str]]:
    """The axes of each operand and of the result, with `...` spelled out."""
    if not isinstance(equation, str):
        raise WorkloadError("einsum: the first argument must be an equation, such as 'ik,kj->ij'")
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = [_subscripts(part) for part in left.split(",")]
    if len(parts) != len(operands):
        raise WorkloadError(f"einsum: '{equation}' has {len(parts)} operands, not {len(operands)}")
    spare = [len(x.shape) - len(a + b) for (a, _, b), x in zip(parts, operands, strict=True)]
    batch = [f"b{position}" for position in range(max(spare))]
    inputs = []
    for (before, dots, after), count, x in zip(parts, spare, operands, strict=True):
        if count < 0 or (count and not dots):
            raise WorkloadError(f"einsum: '{before}{dots}{after}' does not fit {shown(x)}")
        inputs.append([*before, *batch[len(batch) - count :], *after])
    uses = Counter(label for before, _, after in parts for label in before + after)
    if not arrow:
        return inputs, batch + sorted(label for label, count in uses.items() if count == 1)
    before, dots, after = _subscripts(right)
    for label in before + after:
        if label not in uses or right.count(label) > 1:
            raise WorkloadError(
                f"einsum: the result's axis '{label}' must appear once there, and in an operand"
            )
    if batch and not dots:
        raise WorkloadError(f"einsum: the result of '{equation}' needs '...' too")
    return inputs, [*before, *batch, *after]


def _subscripts(text: str) -> tuple[str, str, str]:
    match = _SUBSCRIPTS.fullmatch(text)
    if match is None:
        raise WorkloadError(f"einsum: {text!r} must be letters, with at most one '...'")
    return match[1], match[2] or "", match[3]


def _batch_names(count: int) -> list[str]:
    return ["b"] if count == 1 else [f"b{position}" for position in range(count)]
