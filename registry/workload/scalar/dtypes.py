"""The element types, by NumPy's names."""

import ctypes

ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float32": 4,
    "float64": 8,
}
SHORT_NAMES = {
    dtype: dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
    for dtype in ITEM_BYTES
}


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def limits(dtype: str) -> tuple[int | float, int | float]:
    """The least and greatest value: infinite for floats."""
    if is_float(dtype):
        return float("-inf"), float("inf")
    bits = 1 if dtype == "bool" else 8 * ITEM_BYTES[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def held(value: int | float, dtype: str) -> int | float:
    """`value` as an element of this type holds it: floats round and integers wrap."""
    if is_float(dtype):
        return ctypes.c_float(value).value if dtype == "float32" else float(value)
    if dtype == "bool":
        return bool(value)
    least = limits(dtype)[0]
    return (int(value) - int(least)) % (1 << 8 * ITEM_BYTES[dtype]) + int(least)


def promote(a: str, b: str) -> str:
    """The type that NumPy gives to arithmetic on arrays of these two types."""
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    if is_float(a) or is_float(b):
        exact_in_float32 = all(t == "float32" or ITEM_BYTES[t] <= 2 for t in (a, b))
        return "float32" if exact_in_float32 else "float64"
    return "int16" if {a, b} == {"int8", "uint8"} else max(a, b, key=ITEM_BYTES.__getitem__)
