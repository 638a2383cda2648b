"""The element types, by NumPy's names."""

import ctypes
import math
from collections.abc import Callable
from typing import Literal, NamedTuple


class DType(NamedTuple):
    """`short` is its name in specs. A float has its way of rounding, and the relative error that
    a correct kernel may show."""

    short: str
    bytes: int
    kind: Literal["bool", "signed", "unsigned", "float"]
    round: Callable[[float], float] = float
    tolerance: float = 0.0


def _single(x: float) -> float:
    return ctypes.c_float(x).value


def _half(digits: int, least: int, most: float) -> Callable[[float], float]:
    """Rounding, by way of float32, to so many bits and to multiples of `2 ** least`."""

    def rounded(x: float) -> float:
        if not math.isfinite(x := _single(x)):
            return x
        step = 2.0 ** max(math.frexp(x)[1] - digits, least)
        size = round(abs(x) / step) * step
        return math.copysign(size if size <= most else math.inf, x)

    return rounded


# Narrower types come first within a kind, and integers before floats: `promote` takes the first.
DTYPES = {
    "bool": DType("bool", 1, "bool"),
    "int8": DType("i8", 1, "signed"),
    "uint8": DType("u8", 1, "unsigned"),
    "int16": DType("i16", 2, "signed"),
    "int32": DType("i32", 4, "signed"),
    "int64": DType("i64", 8, "signed"),
    "float16": DType("f16", 2, "float", _half(11, -24, 65504.0), 2e-3),
    "bfloat16": DType("bf16", 2, "float", _half(8, -133, 255 * 2.0**120), 1.6e-2),
    "float32": DType("f32", 4, "float", _single, 1e-4),
    "float64": DType("f64", 8, "float", float, 1e-10),
}
ITEM_BYTES = {name: dtype.bytes for name, dtype in DTYPES.items()}
SHORT_NAMES = {name: dtype.short for name, dtype in DTYPES.items()}
LONG_NAMES = {given: name for name, dtype in DTYPES.items() for given in (dtype.short, name)}


def is_float(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].kind == "float"


def is_half(dtype: str) -> bool:
    """A 16-bit float. It is only stored, chosen by `where`, and cast to and from float32."""
    return is_float(dtype) and ITEM_BYTES[dtype] == 2


def is_integer(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].kind in ("signed", "unsigned")


def is_signed(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].kind == "signed"


def limits(dtype: str) -> tuple[int | float, int | float]:
    """The least and greatest value: infinite for floats."""
    if is_float(dtype):
        return float("-inf"), float("inf")
    bits = 1 if dtype == "bool" else 8 * ITEM_BYTES[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def held(value: int | float, dtype: str) -> int | float:
    """`value` as an element of this type holds it: floats round and integers wrap."""
    if is_float(dtype):
        return DTYPES[dtype].round(value)
    if dtype == "bool":
        return bool(value)
    least = limits(dtype)[0]
    return (int(value) - int(least)) % (1 << 8 * ITEM_BYTES[dtype]) + int(least)


def promote(a: str, b: str) -> str:
    """The type that NumPy gives to arithmetic on arrays of these two types."""
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    holding = (name for name in DTYPES if _holds(name, a) and _holds(name, b))
    return next(holding, "float64")


def _holds(wide: str, narrow: str) -> bool:
    wider = ITEM_BYTES[wide] > ITEM_BYTES[narrow]
    return wide == narrow or (wider and (is_float(wide) or not is_float(narrow)))
