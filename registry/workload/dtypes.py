"""The element types, by NumPy's names."""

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
