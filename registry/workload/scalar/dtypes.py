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


class SmallType(NamedTuple):
    bits: int
    held_in: str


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
    "uint16": DType("u16", 2, "unsigned"),
    "int32": DType("i32", 4, "signed"),
    "uint32": DType("u32", 4, "unsigned"),
    "int64": DType("i64", 8, "signed"),
    "uint64": DType("u64", 8, "unsigned"),
    "float16": DType("f16", 2, "float", _half(11, -24, 65504.0), 2e-3),
    "bfloat16": DType("bf16", 2, "float", _half(8, -133, 255 * 2.0**120), 1.6e-2),
    "float32": DType("f32", 4, "float", _single, 1e-4),
    "float64": DType("f64", 8, "float", float, 1e-10),
}
# A model's inputs and outputs may have these, with a byte for each element. No workload does.
SMALL_TYPES = {
    "int2": SmallType(2, "int8"),
    "uint2": SmallType(2, "uint8"),
    "int4": SmallType(4, "int8"),
    "uint4": SmallType(4, "uint8"),
    "float4_e2m1fn": SmallType(4, "float32"),
    **{
        f"float8_{layout}": SmallType(8, "float32")
        for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
}
ITEM_BYTES = {name: dtype.bytes for name, dtype in DTYPES.items()} | dict.fromkeys(SMALL_TYPES, 1)
SHORT_NAMES = {name: dtype.short for name, dtype in DTYPES.items()}
LONG_NAMES = {given: name for name, dtype in DTYPES.items() for given in (dtype.short, name)}
BITS = {"float32": "int32", "float64": "int64"}  # The integer that holds a float's bits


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
    if DTYPES[wide].kind == "unsigned" != DTYPES[narrow].kind:
        return False
    return wide == narrow or (wider and (is_float(wide) or not is_float(narrow)))
