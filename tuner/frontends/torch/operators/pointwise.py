"""Operators that map elements. Their operands are first brought to one type, by PyTorch's rules."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from registry.workload.scalar.dtypes import is_float
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.frontends.torch.values import dtype_name
from tuner.graph.operators import elementwise as ops
from tuner.graph.operators.base import Operator
from tuner.graph.operators.checks import Check
from tuner.graph.operators.movement import Expand

# A last digit may decide their results.
_STEPS = {
    "ceil": ops.Ceil(),
    "floor": ops.Floor(),
    "isinf": ops.IsInf(),
    "isnan": ops.IsNaN(),
    "round": ops.Round(),
}
_COMPARISONS = {
    "eq": ops.Equal(),
    "ne": ops.NotEqual(),
    "gt": ops.Greater(),
    "ge": ops.GreaterOrEqual(),
    "lt": ops.Less(),
    "le": ops.LessOrEqual(),
}
_LOGIC = {"and": ops.And(), "or": ops.Or(), "xor": ops.Xor()}


def _step(op: Operator) -> Translator:
    def translate(site: Site, x: Any, decimals: int = 0) -> str:
        require(not decimals, "rounding to decimals")
        return site.emit(op, site.rounded(x, like(x).dtype))

    return translate


def _scaled(op: Operator) -> Translator:
    def translate(site: Site, x: Any, other: Any, alpha: Any = 1) -> str:
        second = site.typed(other)
        second = second if alpha == 1 else site.emit(ops.Mul(), second, site.typed(alpha))
        return site.emit(op, site.typed(x), second)

    return translate


def _common(site: Site, *operands: Any) -> list[str]:
    """For a result whose type says nothing of theirs."""

    def sample(x: Any) -> Any:
        if isinstance(value := like(x), torch.Tensor):
            return torch.empty([1] * value.ndim, dtype=value.dtype, device="meta")
        return 1 if isinstance(value, torch.SymInt) else site.number(x)

    dtype = torch.result_type(*map(sample, operands))
    return [site.rounded(x, dtype) for x in operands]


def _comparison(op: Operator) -> Translator:
    return lambda site, x, other: site.emit(op, *_common(site, x, other))


def _logical(op: Operator) -> Translator:
    return lambda site, x, other: site.emit(op, site.tensor(x, "bool"), site.tensor(other, "bool"))


def _bitwise(op: Operator) -> Translator:
    return lambda site, x, other: site.emit(op, site.typed(x), site.typed(other))


def _bitwise_not(site: Site, x: Any) -> str:
    return site.emit(ops.Not() if site.dtype == "bool" else ops.Invert(), site.typed(x))


def _divided(site: Site, x: Any, other: Any) -> tuple[str, str]:
    """The operands of a division that gives a whole quotient, or what is left."""
    dividend, divisor = (site.rounded(each, site.result.dtype) for each in (x, other))
    if not is_float(site.dtype) and (isinstance(other, fx.Node) or not other):
        spread = site.emit(Expand(), divisor, site.sizes(site.shape))
        site.emit(Check(f"{site.node.name!r} divides an integer by zero"), spread)
    return dividend, divisor


def _div(site: Site, x: Any, other: Any, rounding_mode: str | None = None) -> str:
    operands = _divided(site, x, other) if rounding_mode else (site.typed(x), site.typed(other))
    if rounding_mode == "floor":
        return site.emit(ops.FloorDiv(), *operands)
    require(not rounding_mode or not is_float(site.dtype), "truncating a quotient of floats")
    return site.emit(ops.Div(), *operands)


def _elu(site: Site, x: Any, alpha: float, scale: float, input_scale: float) -> str:
    require(input_scale == 1, "a scaled input")
    return site.emit(ops.Selu(site.number(alpha), site.number(scale)), site.typed(x))


def _to_copy(site: Site, x: Any) -> str:
    own, wanted = like(x).dtype, site.result.dtype
    name = site.tensor(x) if wanted.is_floating_point else site.rounded(x, own)
    return name if own == wanted else site.cast(name, dtype_name(wanted))


def _assert(site: Site, x: Any, assert_msg: str = "an assertion on data has failed") -> list[str]:
    require(all(size == 1 for size in site.shape_of(x)), "an assertion on several values")
    site.emit(Check(assert_msg), site.tensor(x, "bool"))
    return []


OPERATORS: dict[str, Translator] = {
    **{name: _step(op) for name, op in _STEPS.items()},
    **{name: _comparison(op) for name, op in _COMPARISONS.items()},
    **{f"logical_{name}": _logical(op) for name, op in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(op) for name, op in _LOGIC.items()},
    "_assert_async": _assert,
    "_to_copy": _to_copy,
    "add": _scaled(ops.Add()),
    "bitwise_not": _bitwise_not,
    "div": _div,
    "elu": _elu,
    "fmod": lambda site, x, other: site.emit(ops.Mod(fmod=True), *_divided(site, x, other)),
    "hardsigmoid": lambda site, x: site.emit(ops.HardSigmoid(1 / 6, 0.5), site.typed(x)),
    "leaky_relu": lambda site, x, negative_slope: site.emit(
        ops.LeakyRelu(site.number(negative_slope)), site.typed(x)
    ),
    "logical_not": lambda site, x: site.emit(ops.Not(), site.tensor(x, "bool")),
    "prims.convert_element_type": lambda site, a: _to_copy(site, a),
    "remainder": lambda site, x, other: site.emit(ops.Mod(), *_divided(site, x, other)),
    "sign": lambda site, x: site.emit(ops.Sign(keeps_nan=False), site.typed(x)),
    "sub": _scaled(ops.Sub()),
    "true_divide": _div,
    "where": lambda site, condition, x, other: site.emit(
        ops.Where(), site.tensor(condition, "bool"), site.typed(x), site.typed(other)
    ),
}
