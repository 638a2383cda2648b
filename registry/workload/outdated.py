"""Today's form of a stored workload whose norms or attention were defined before revision 0005.

They are found by the names that `ops` then gave their stages, so a workload needs no spec.
"""

from __future__ import annotations

import contextlib
import math
import re

from registry.errors import WorkloadError
from registry.workload import ops, te
from registry.workload.canonical import producers_first, rebuilt
from registry.workload.ops.attending import attention_weights, masked_scores, scaled
from registry.workload.ops.builder import TENSORS, Rows
from registry.workload.ops.pointwise import as_float
from registry.workload.scalar.expr import Const, Expr, Load, Op, walk
from registry.workload.scalar.value import Value
from registry.workload.tensor import Tensor, define, stretched
from registry.workload.workload import Workload

MARKS = ("norm_rstd", "scores")  # The JSON of an outdated workload holds one of these.


def updated(old: Workload) -> Workload | None:
    """None if it is up to date. Each old stage's name passes to the stage that does its job."""
    new = {x: x for x in old.inputs}
    for stage in old.stages:
        new[stage] = last = _renamed(stage, stage.name, new)
        # These are raised for every stage but the last of such an operator.
        with contextlib.suppress(ValueError, IndexError, WorkloadError):
            today, operands = _norm(last) if _name(last).endswith("_norm") else _weights(last, old)
            new[stage] = _with_old_names(today, last, operands)
    workload = Workload(old.inputs, [new[x] for x in old.outputs], old.name, spec=old.spec)
    return None if workload == old else workload


def _norm(last: Tensor) -> tuple[Tensor, list[Tensor]]:
    rstd = _producer(last, "norm_rstd")
    (x,) = (t for t in _producer(rstd, "norm_squares").producers if _name(t) != "norm_mean")
    (eps,) = _literals(rstd, "add")
    outer, rest = _peeled(last.body)
    if _name(last) == "rms_norm":
        return ops.rms_norm(x, outer, eps), [x, outer]
    weight, _ = _peeled(rest)
    return ops.layer_norm(x, weight, outer, eps), [x, weight, outer]


def _weights(last: Tensor, old: Workload) -> tuple[Tensor, list[Tensor]]:
    scores = _producer(_producer(last, "softmax_exp"), "scores")
    products = _producer(scores, "products")
    masks = [x for x in scores.producers if x is not products]
    (scale,) = _literals(scores, "mul") or [1.0]

    def old_score(at: tuple[Value, ...], causal: bool) -> Value:
        value = as_float(products[at]) * scale
        for mask in masks:
            given = mask[stretched(mask.shape, at, scores.shape)]
            value = te.where(given, value, -math.inf) if mask.dtype == "bool" else value + given
        return te.where(at[-1] <= at[-2], value, -math.inf) if causal else value

    def matches(causal: bool) -> bool:
        """A user's own stages may have such plain names too."""
        expected = define(products.shape, lambda *at: old_score(at, causal), "scores")
        return Workload(old.inputs, [expected]) == Workload(old.inputs, [scores])

    if _name(last) != "softmax" or len(scores.shape) < 2 or len(masks) > 1:
        raise ValueError
    causal = bool([matches(False), matches(True)].index(True))
    given, axis = Rows(masks[0]) if masks else None, len(scores.shape) - 1
    masked = masked_scores(TENSORS, scaled(TENSORS, Rows(products), scale), given, causal)
    today = attention_weights(TENSORS, masked, axis, given is not None)
    return today.tensor, [products, *masks]


def _with_old_names(today: Tensor, last: Tensor, operands: list[Tensor]) -> Tensor:
    """Both forms are chains, and today's has the old stages' shapes with more in between."""
    before, after = (producers_first(operands, [x], lambda t: t.producers) for x in (last, today))
    names = {}
    for stage in reversed(after):
        same = before and (before[-1].reducer, before[-1].extents) == (stage.reducer, stage.extents)
        names[stage] = before.pop().name if same else f"{last.name}_{stage.name}"
    new: dict[Tensor, Tensor] = {}
    for stage in after:
        new[stage] = _renamed(stage, names[stage], new)
    if before:
        raise ValueError
    return new[today]


def _renamed(stage: Tensor, name: str, sources: dict[Tensor, Tensor]) -> Tensor:
    assert stage.body is not None
    return rebuilt(stage, name, stage.body, sources, {})


def _name(stage: Tensor) -> str:
    return re.sub(r"_\d+$", "", stage.name)


def _producer(stage: Tensor, name: str) -> Tensor:
    (found,) = (x for x in stage.producers if _name(x) == name and x.body is not None)
    return found


def _literals(stage: Tensor, op: str) -> list[float]:
    assert stage.body is not None
    args = (
        x for node in walk(stage.body) if isinstance(node, Op) and node.op == op for x in node.args
    )
    return [x.value for x in args if isinstance(x, Const)]


def _peeled(node: Expr | None) -> tuple[Tensor, Expr]:
    """rest * w[...]  ->  w, rest. So for a sum too, and whatever casts there are."""
    match _uncast(node):
        case Op(_, (a, b)):
            for read, rest in ((_uncast(a), b), (_uncast(b), a)):
                if isinstance(read, Load):
                    return read.source, rest
    raise ValueError


def _uncast(node: Expr | None) -> Expr | None:
    return _uncast(node.args[0]) if isinstance(node, Op) and node.op == "cast" else node
