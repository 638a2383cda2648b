"""Operators that map elements. Their operands are first brought to one type, by PyTorch's rules."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.value import Operand
from tuner.frontends.torch.site import Site, Translator, like, require, working
from tuner.frontends.torch.values import dtype_name
from tuner.graph.ops import formulas

_UNARY = {
    name.lower(): name
    for name in (
        "Abs Ceil Cos Erf Exp Floor HardSwish IsInf IsNaN Log Mish Neg Reciprocal Relu Round "  # noqa: SIM905
        "Sigmoid Sin Sqrt Tanh".split()
    )
} | {"silu": "Swish"}
_BINARY = {"mul": "Mul", "maximum": "Max", "minimum": "Min", "remainder": "Mod"}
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
        return site.emit(op, site.tensor(x) if op.startswith("Is") else site.typed(x))

    return translate


def _binary(op: str) -> Translator:
    return lambda site, x, other: site.emit(op, site.typed(x), site.typed(other))


def _formula(function: Callable[..., Operand]) -> Translator:
    return lambda site, **operands: site.map(function, *map(site.typed, operands.values()))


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
    rounded = (torch.tensor(x, dtype=dtype).item() if type(x) is float else x for x in operands)
    return [site.tensor(x, working(dtype)) for x in rounded]


def _comparison(op: str) -> Translator:
    return lambda site, x, other: site.emit(op, *_common(site, x, other))


def _logical(op: str) -> Translator:
    return lambda site, **operands: site.emit(
        op, *(site.tensor(x, "bool") for x in operands.values())
    )


def _bitwise(op: str, function: Callable[..., Operand]) -> Translator:
    return lambda site, **operands: (_logical(op) if site.dtype == "bool" else _formula(function))(
        site, **operands
    )


def _div(site: Site, x: Any, other: Any, rounding_mode: str | None = None) -> str:
    operands = site.typed(x), site.typed(other)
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
    return site.map(
        lambda v: te.where(v * beta > threshold, v, formulas.softplus(v * beta) / beta),
        site.typed(x),
    )


def _to_copy(site: Site, x: Any, **_: Any) -> str:
    wanted = site.result.dtype
    return (
        site.tensor(x) if like(x).dtype == wanted else site.cast(site.tensor(x), dtype_name(wanted))
    )


OPERATORS: dict[str, Translator] = {
    **{name: _unary(op) for name, op in _UNARY.items()},
    **{name: _binary(op) for name, op in _BINARY.items()},
    **{name: _comparison(op) for name, op in _COMPARISONS.items()},
    **{f"logical_{name}": _logical(op) for name, (op, _) in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(*both) for name, both in _LOGIC.items()},
    "_to_copy": _to_copy,
    "add": _scaled("Add"),
    "bitwise_not": _bitwise("Not", lambda x: x ^ te.cast(-1, x.dtype)),
    "clamp": _clamp,
    "div": _div,
    "elu": _elu,
    "fmod": _formula(formulas.fmod),
    "gelu": lambda site, x, approximate: site.emit("Gelu", site.typed(x), approximate=approximate),
    "hardsigmoid": lambda site, x: site.emit("HardSigmoid", site.typed(x), alpha=1 / 6, beta=0.5),
    "hardtanh": lambda site, x, min_val, max_val: _clamp(site, x, min_val, max_val),
    "leaky_relu": lambda site, x, negative_slope: site.emit(
        "LeakyRelu", site.typed(x), alpha=site.number(negative_slope)
    ),
    "logical_not": _logical("Not"),
    "ne": lambda site, x, other: site.map(operator.ne, *_common(site, x, other)),
    "pow": _pow,
    "rsqrt": _formula(te.rsqrt),
    "sign": _formula(lambda x: te.cast(x > 0, x.dtype) - te.cast(x < 0, x.dtype)),
    "softplus": _softplus,
    "sub": _scaled("Sub"),
    "where": lambda site, condition, x, other: site.emit(
        "Where", site.tensor(condition, "bool"), site.typed(x), site.typed(other)
    ),
}
