"""Operators that map elements. Their operands are first brought to one type, by PyTorch's rules."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.value import Operand
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.frontends.torch.values import dtype_name
from tuner.graph.operators import formulas

_UNARY = {
    name.lower(): name
    for name in (
        "Abs Ceil Cos Erf Exp Floor HardSwish IsInf IsNaN Log Mish Neg Reciprocal Relu Round "  # noqa: SIM905
        "Sigmoid Sin Sqrt Tanh".split()
    )
} | {"silu": "Swish"}
_STEPS = ("Ceil", "Floor", "IsInf", "IsNaN", "Round")  # A last digit may decide their results.
_BINARY = {"mul": "Mul", "maximum": "Max", "minimum": "Min"}
_COMPARISONS = {
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
}
_LOGIC = {"and": ("And", operator.and_), "or": ("Or", operator.or_), "xor": ("Xor", operator.xor)}


def _unary(op: str) -> Translator:
    def translate(site: Site, x: Any, decimals: int = 0) -> str:
        require(not decimals, "rounding to decimals")
        return site.emit(op, site.rounded(x, like(x).dtype) if op in _STEPS else site.typed(x))

    return translate


def _binary(op: str) -> Translator:
    return lambda site, x, other: site.emit(op, site.typed(x), site.typed(other))


def _scaled(op: str) -> Translator:
    def translate(site: Site, x: Any, other: Any, alpha: Any = 1) -> str:
        second = site.typed(other)
        second = second if alpha == 1 else site.emit("Mul", second, site.typed(alpha))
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


def _comparison(op: str) -> Translator:
    return lambda site, x, other: site.emit(op, *_common(site, x, other))


def _logical(op: str) -> Translator:
    return lambda site, x, other: site.emit(op, site.tensor(x, "bool"), site.tensor(other, "bool"))


def _bitwise(op: str, function: Callable[..., Operand]) -> Translator:
    def translate(site: Site, x: Any, other: Any) -> str:
        operands = site.typed(x), site.typed(other)
        return site.emit(op, *operands) if site.dtype == "bool" else site.map(function, *operands)

    return translate


def _bitwise_not(site: Site, x: Any) -> str:
    if site.dtype == "bool":
        return site.emit("Not", site.typed(x))
    return site.map(lambda v: v ^ te.cast(-1, v.dtype), site.typed(x))


def _divided(site: Site, x: Any, other: Any) -> tuple[str, str]:
    """The operands of a division that gives a whole quotient, or what is left."""
    dividend, divisor = (site.rounded(each, site.result.dtype) for each in (x, other))
    if not is_float(site.dtype) and (isinstance(other, fx.Node) or not other):
        spread = site.emit("Expand", divisor, site.sizes(site.shape))
        site.check(f"{site.node.name!r} divides an integer by zero", lambda n: n != 0, spread)
    return dividend, divisor


def _div(site: Site, x: Any, other: Any, rounding_mode: str | None = None) -> str:
    operands = _divided(site, x, other) if rounding_mode else (site.typed(x), site.typed(other))
    if rounding_mode == "floor":
        return site.map(operator.floordiv, *operands)
    require(not rounding_mode or not is_float(site.dtype), "truncating a quotient of floats")
    return site.emit("Div", *operands)


def _pow(site: Site, x: Any, exponent: Any) -> str:
    return site.emit("Pow", site.typed(x), site.typed(exponent))


def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> str:
    return site.emit("Clip", *map(site.typed, (x, min, max)))


def _elu(site: Site, x: Any, alpha: float, scale: float, input_scale: float) -> str:
    require(input_scale == 1, "a scaled input")
    return site.emit("Selu", site.typed(x), alpha=site.number(alpha), gamma=site.number(scale))


def _softplus(site: Site, x: Any, beta: float, threshold: float) -> str:
    beta, threshold = site.number(beta), site.number(threshold)
    return site.map(
        lambda v: te.where(v * beta > threshold, v, formulas.softplus(v * beta) / beta),
        site.typed(x),
    )


def _to_copy(site: Site, x: Any) -> str:
    own, wanted = like(x).dtype, site.result.dtype
    name = site.tensor(x) if wanted.is_floating_point else site.rounded(x, own)
    return name if own == wanted else site.cast(name, dtype_name(wanted))


def _assert(site: Site, x: Any, assert_msg: str = "an assertion on data has failed") -> list[str]:
    require(all(size == 1 for size in site.shape_of(x)), "an assertion on several values")
    site.check(assert_msg, lambda holds: holds, site.tensor(x, "bool"))
    return []


OPERATORS: dict[str, Translator] = {
    **{name: _unary(op) for name, op in _UNARY.items()},
    **{name: _binary(op) for name, op in _BINARY.items()},
    **{name: _comparison(op) for name, op in _COMPARISONS.items()},
    **{f"logical_{name}": _logical(op) for name, (op, _) in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(*both) for name, both in _LOGIC.items()},
    "_assert_async": _assert,
    "_to_copy": _to_copy,
    "add": _scaled("Add"),
    "bitwise_not": _bitwise_not,
    "clamp": _clamp,
    "div": _div,
    "elu": _elu,
    "fmod": lambda site, x, other: site.map(formulas.fmod, *_divided(site, x, other)),
    "gelu": lambda site, x, approximate: site.emit("Gelu", site.typed(x), approximate=approximate),
    "hardsigmoid": lambda site, x: site.emit("HardSigmoid", site.typed(x), alpha=1 / 6, beta=0.5),
    "hardtanh": lambda site, x, min_val, max_val: _clamp(site, x, min_val, max_val),
    "leaky_relu": lambda site, x, negative_slope: site.emit(
        "LeakyRelu", site.typed(x), alpha=site.number(negative_slope)
    ),
    "logical_not": lambda site, x: site.emit("Not", site.tensor(x, "bool")),
    "ne": lambda site, x, other: site.map(operator.ne, *_common(site, x, other)),
    "pow": _pow,
    "prims.convert_element_type": lambda site, a: _to_copy(site, a),
    "remainder": lambda site, x, other: site.emit("Mod", *_divided(site, x, other)),
    "rsqrt": lambda site, x: site.map(te.rsqrt, site.typed(x)),
    "sign": lambda site, x: site.map(
        lambda v: te.cast(v > 0, v.dtype) - te.cast(v < 0, v.dtype), site.typed(x)
    ),
    "softplus": _softplus,
    "sub": _scaled("Sub"),
    "where": lambda site, condition, x, other: site.emit(
        "Where", site.tensor(condition, "bool"), site.typed(x), site.typed(other)
    ),
}
