"""Conversions between float32 and the 16-bit floats, which are held as their bits.

They round to even and keep denormals, which x86's own conversion to bfloat16 does not.
"""

from __future__ import annotations

from tuner.backends.cpu.text import FunctionText, literal, type_of

_INFINITY, _SIZE = 0x7F800000, 0x7FFFFFFF  # In the bits of a float32
_REBIAS = (127 - 15) << 23


class _Bits:
    """Operations on the bits of float32 values. A number stands for itself in every lane."""

    def __init__(self, text: FunctionText, lanes: int) -> None:
        self.text, self.lanes = text, lanes
        self.word, self.short, self.single = (
            type_of(t, lanes) for t in ("int32", "int16", "float32")
        )
        self.half = self.single.replace("float", "half")

    def __call__(self, opcode: str, a: str, b: str | int) -> str:
        return self.text.value(f"{opcode} {self.word} {a}, {self._operand(b)}")

    def where(self, test: str, then: str | int, otherwise: str) -> str:
        sides = ", ".join(f"{self.word} {self._operand(x)}" for x in (then, otherwise))
        return self.text.value(f"select {type_of('bool', self.lanes)} {test}, {sides}")

    def to(self, opcode: str, value: str, source: str, result: str) -> str:
        return self.text.value(f"{opcode} {source} {value} to {result}")

    def as_float(self, opcode: str, bits: str, number: float) -> str:
        value = self.to("bitcast", bits, self.word, self.single)
        operand = literal(number, "float32", self.lanes)
        result = self.text.value(f"{opcode} {self.single} {value}, {operand}")
        return self.to("bitcast", result, self.single, self.word)

    def rounded(self, bits: str, dropped: int) -> str:
        odd = self("and", self("lshr", bits, dropped), 1)
        return self("lshr", self("add", self("add", bits, (1 << dropped - 1) - 1), odd), dropped)

    def _operand(self, x: str | int) -> str:
        return x if isinstance(x, str) else literal(x, "int32", self.lanes)


def widened(text: FunctionText, value: str, dtype: str, lanes: int) -> str:
    do = _Bits(text, lanes)
    if dtype == "float16" and text.target.isa != "sse2":
        return do.to("fpext", do.to("bitcast", value, do.short, do.half), do.half, do.single)
    bits = do("shl", do.to("zext", value, do.short, do.word), 16)
    if dtype == "float16":
        size = do("lshr", do("and", bits, _SIZE), 3)
        special = do("icmp uge", size, 0x7C00 << 13)
        size = do.where(special, do("or", size, _INFINITY), do.as_float("fmul", size, 2.0**112))
        bits = do("or", size, do("and", bits, ~_SIZE))
    return do.to("bitcast", bits, do.word, do.single)


def narrowed(text: FunctionText, value: str, dtype: str, lanes: int) -> str:
    do = _Bits(text, lanes)
    if dtype == "float16" and text.target.isa != "sse2":
        return do.to("bitcast", do.to("fptrunc", value, do.single, do.half), do.half, do.short)
    bits = do.to("bitcast", value, do.single, do.word)
    is_nan = text.value(f"fcmp uno {do.single} {value}, {value}")
    if dtype == "bfloat16":
        return do.to("trunc", do.where(is_nan, 0x7FC0, do.rounded(bits, 16)), do.word, do.short)
    size = do("and", bits, _SIZE)
    # Adding 0.5 rounds it to a multiple of 2⁻²⁴, which is the step of float16's denormals.
    tiny = do("sub", do.as_float("fadd", size, 0.5), 0x3F000000)
    result = do.where(
        do("icmp ult", size, 113 << 23), tiny, do.rounded(do("sub", size, _REBIAS), 13)
    )
    result = do.where(is_nan, 0x7E00, do.where(do("icmp uge", size, 143 << 23), 0x7C00, result))
    return do.to(
        "trunc", do("or", result, do("lshr", do("xor", bits, size), 16)), do.word, do.short
    )


def tf32(text: FunctionText, value: str, lanes: int) -> str:
    """It stays a float32."""
    do = _Bits(text, lanes)
    bits = do.to("bitcast", value, do.single, do.word)
    is_nan = text.value(f"fcmp uno {do.single} {value}, {value}")
    kept = do.where(is_nan, bits, do("and", do("add", bits, 0x1000), -0x2000))
    return do.to("bitcast", kept, do.word, do.single)
