"""Matrix products."""

from __future__ import annotations

import operator

from registry.errors import ModelError
from registry.workload import ops, te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.value import Value
from tuner.graph import assume
from tuner.graph.data import (
    Data,
)
from tuner.graph.operators.base import Operator
from tuner.graph.pointwise import mapped, pointwise
from tuner.graph.view import View, compute


def matmul(a: View, b: View) -> View:
    """As `numpy.matmul`."""
    if not a.ndim or not b.ndim:
        raise ModelError("an operand has no axes")
    assume.same(a.shape[-1], b.shape[-2:][0], "the inner sizes")
    if b.ndim == 1:
        return matmul(a, b.reshape([*b.shape, 1])).reshape(a.shape[:-1])
    if b.ndim == 2:
        return _by_matrix(a, b.simple())
    if a.ndim == 1:
        return matmul(a.reshape([1, *a.shape]), b).reshape([*b.shape[:-2], b.shape[-1]])
    batch = assume.broadcast(a.shape[:-2], b.shape[:-2])
    left, right = (x.readable().expand([*batch, *x.shape[-2:]]) for x in (a, b))
    k = te.reduce_axis(a.shape[-1])

    def element(at: list[Value]) -> Value:
        return te.sum(left[[*at[:-1], k]] * right[[*at[:-2], k, at[-1]]], k)

    name = "matmul" if a.base.constant or b.base.constant else "batch_matmul"
    return compute([*batch, a.shape[-2], b.shape[-1]], element, name)


def as_rows(x: View) -> View:
    """With the rows apart that a reshape has merged."""
    digits = [digit.extent for digits in x.axes[:-1] for digit in digits]
    return x.reshape([*(digits or x.shape[:-1]), x.shape[-1]])


def _by_matrix(a: View, b: View) -> View:
    """The rows keep their order in memory."""
    rows = as_rows(a).simple()
    last, k = rows.ndim - 1, te.reduce_axis(a.shape[-1])
    result = compute(
        [*rows.shape[:-1], b.shape[1]],
        lambda at: te.sum(rows[[*at[:-1], k]] * b[[k, at[-1]]], k),
        "matmul",
        [*(axis for axis in rows.order if axis != last), last],
    )
    return result.reshape([*a.shape[:-1], b.shape[1]])


class ScaledSum(Operator):
    """`alpha * x + beta * bias`, as BLAS ends a matmul."""

    alpha: float
    beta: float

    def define(self, x: View, bias: Data | None = None) -> View:
        alpha, beta = self.alpha, self.beta
        if not is_float(x.dtype):  # A whole factor keeps integers out of floats.
            alpha, beta = (int(n) if float(n).is_integer() else n for n in (alpha, beta))
        if alpha != 1:
            x = mapped(lambda v: v * alpha, x, "mul")
        if bias is None or beta == 0:
            return x
        add = operator.add if beta == 1 else lambda v, c: v + te.cast(c * beta, v.dtype)
        return pointwise(add, x, bias, name="add")


class Einsum(Operator, onnx="Einsum"):
    equation: str

    def define(self, *operands: View) -> View:
        return View.of(ops.einsum(self.equation, *(x.tensor() for x in operands)))
