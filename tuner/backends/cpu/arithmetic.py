"""The operations of the expression language as LLVM instructions, on scalars or vectors."""

from __future__ import annotations

from collections.abc import Sequence

from registry.workload.scalar.dtypes import BITS, ITEM_BYTES, is_float, is_half, is_signed, limits
from registry.workload.scalar.expr import COMPARISONS, TRANSCENDENTAL
from tuner.backends.cpu import halves, maths
from tuner.backends.cpu.text import FunctionText, literal, suffix_of, type_of

_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "round": "roundeven",
    "fma": "fmuladd",
}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


class Arithmetic:
    """Operations on values of one type."""

    def __init__(self, text: FunctionText, dtype: str, lanes: int) -> None:
        self.text, self.dtype, self.lanes = text, dtype, lanes
        self.type = type_of(dtype, lanes)

    def apply(self, name: str, args: Sequence[str]) -> str:
        if name in COMPARISONS:
            return self.compare(name, *args)
        if name in ("max", "min"):
            return self.extreme(name, *args)
        if name in ("floordiv", "mod"):
            divide = self._divide_floats if is_float(self.dtype) else self._divide_integers
            return divide(*args)[name == "mod"]
        if name in TRANSCENDENTAL or name == "decay":
            return maths.emit(name, args[0], self.dtype, self.lanes, self.text)
        if name == "bits":
            whole = type_of(BITS[self.dtype], self.lanes)
            return self.text.value(f"bitcast {self.type} {args[0]} to {whole}")
        if name == "tf32":
            return halves.tf32(self.text, args[0], self.lanes)
        if not is_float(self.dtype):
            return self._on_integers(name, args)
        if name in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[name], *args)
        return self.instruction(f"f{name}", *args)

    def instruction(self, opcode: str, *args: str) -> str:
        return self.text.value(f"{opcode} {self.type} {', '.join(args)}")

    def intrinsic(self, name: str, *args: str) -> str:
        function = f"llvm.{name}.{suffix_of(self.dtype, self.lanes)}"
        return self.text.call(self.type, function, *((self.type, arg) for arg in args))

    def number(self, value: int | float) -> str:
        return literal(value, self.dtype, self.lanes)

    def select(self, condition: str, then: str, otherwise: str, condition_lanes: int = 0) -> str:
        test = type_of("bool", condition_lanes or self.lanes)
        return self.text.value(
            f"select {test} {condition}, {self.type} {then}, {self.type} {otherwise}"
        )

    def compare(self, name: str, left: str, right: str) -> str:
        if is_float(self.dtype):
            return self.instruction(f"fcmp {_FLOAT_TESTS[name]}", left, right)
        sign = "" if name in ("eq", "ne") else "s" if is_signed(self.dtype) else "u"
        return self.instruction(f"icmp {sign}{name}", left, right)

    def extreme(self, name: str, left: str, right: str) -> str:
        """On x86, compare and select is one instruction, and gives `right` if either is NaN."""
        if is_float(self.dtype) and self.text.target.isa == "neon":
            return self.intrinsic(f"{name}imum", left, right)
        if left.startswith("%") and not right.startswith("%"):
            left, right = right, left
        beats = self.compare("lt", *((right, left) if name == "max" else (left, right)))
        result = self.select(beats, left, right)
        if is_float(self.dtype):
            # For a literal this folds away. Otherwise it is an `or`, since all ones is a NaN.
            ones = "0xFFFFFFFFE0000000" if self.dtype == "float32" else "0xFFFFFFFFFFFFFFFF"
            nan = ones if self.lanes == 1 else f"splat ({type_of(self.dtype)} {ones})"
            result = self.select(self.instruction("fcmp uno", left, left), nan, result)
        return result

    def cast(self, value: str, dtype: str) -> str:
        if dtype == "bool":
            return self.compare("ne", value, self.number(0))
        if is_half(self.dtype) != is_half(dtype):
            convert = halves.narrowed if is_half(dtype) else halves.widened
            return convert(self.text, value, dtype if is_half(dtype) else self.dtype, self.lanes)
        to = type_of(dtype, self.lanes)
        if to == self.type:
            return value
        if self.dtype == "float32" and not is_float(dtype) and ITEM_BYTES[dtype] < 4:
            return self._saturated(value, dtype)
        grows = self.dtype == "bool" or ITEM_BYTES[dtype] > ITEM_BYTES[self.dtype]
        if is_float(self.dtype) and not is_float(dtype):
            types = f"{suffix_of(dtype, self.lanes)}.{suffix_of(self.dtype, self.lanes)}"
            function = f"llvm.fpto{'s' if is_signed(dtype) else 'u'}i.sat.{types}"
            return self.text.call(to, function, (self.type, value))
        if is_float(self.dtype):
            opcode = "fpext" if grows else "fptrunc"
        elif is_float(dtype):
            opcode = "sitofp" if is_signed(self.dtype) else "uitofp"
        else:
            opcode = "trunc" if not grows else "sext" if is_signed(self.dtype) else "zext"
        return self.text.value(f"{opcode} {self.type} {value} to {to}")

    def _saturated(self, value: str, dtype: str) -> str:
        """LLVM would take a vector apart for this."""
        least, most = map(self.number, limits(dtype))
        if is_signed(dtype):
            value = self.select(self.instruction("fcmp ord", value, value), value, self.number(0))
        value = self.select(self.compare("lt", least, value), value, least)
        value = self.select(self.compare("lt", value, most), value, most)
        whole = Arithmetic(self.text, "int32", self.lanes)
        value = self.text.value(f"fptosi {self.type} {value} to {whole.type}")
        # Clamped again, it is packed by one instruction.
        for name, limit in zip(("max", "min"), limits(dtype), strict=True):
            value = whole.extreme(name, value, whole.number(limit))
        return whole.cast(value, dtype)

    def _shifted(self, name: str, value: str, count: str) -> str:
        """LLVM leaves a count beyond the width undefined."""
        last = self.number(8 * ITEM_BYTES[self.dtype] - 1)
        inside = self.instruction("icmp ule", count, last)
        if name == "shr" and is_signed(self.dtype):
            return self.instruction("ashr", value, self.select(inside, count, last))
        moved = self.instruction("shl" if name == "shl" else "lshr", value, count)
        return self.select(inside, moved, self.number(0))

    def _on_integers(self, name: str, args: Sequence[str]) -> str:
        if name in ("shl", "shr"):
            return self._shifted(name, *args)
        if name == "not":
            return self.instruction("xor", args[0], self.number(-1))
        if name == "neg":
            return self.instruction("sub", self.number(0), args[0])
        if name == "abs":
            negative = self.compare("lt", args[0], self.number(0))
            return self.select(negative, self._on_integers("neg", args), args[0])
        return self.instruction(name.removeprefix("bit"), *args)

    def _floored(self, remainder: str, divisor: str) -> str:
        """Whether a division that rounded toward zero must go one lower."""
        zero, logic = self.number(0), Arithmetic(self.text, "bool", self.lanes)
        signs = (self.compare("lt", remainder, zero), self.compare("lt", divisor, zero))
        differ = logic.instruction("xor", *signs)
        return logic.instruction("and", differ, self.compare("ne", remainder, zero))

    def _divide_integers(self, a: str, b: str) -> tuple[str, str]:
        # The hardware traps on a divisor of 0, and on the least integer over -1.
        zero, one = self.number(0), self.number(1)
        by_zero = self.compare("eq", b, zero)
        safe = self.select(by_zero, one, b)
        if not is_signed(self.dtype):
            quotient = self.instruction("udiv", a, safe)
            return self.select(by_zero, zero, quotient), self.instruction("urem", a, safe)
        negates = self.compare("eq", b, self.number(-1))
        safe = self.select(negates, one, safe)
        quotient, remainder = self.instruction("sdiv", a, safe), self.instruction("srem", a, safe)
        lower = self._floored(remainder, safe)
        quotient = self.select(lower, self.instruction("sub", quotient, one), quotient)
        quotient = self.select(negates, self.instruction("sub", zero, a), quotient)
        remainder = self.select(lower, self.instruction("add", remainder, safe), remainder)
        return self.select(by_zero, zero, quotient), remainder

    def _divide_floats(self, a: str, b: str) -> tuple[str, str]:
        zero, ratio = self.number(0), self.instruction("fdiv", a, b)
        remainder = self.instruction("frem", a, b)
        lower = self._floored(remainder, b)
        near = self.instruction("fdiv", self.instruction("fsub", a, remainder), b)
        near = self.select(lower, self.instruction("fsub", near, self.number(1)), near)
        whole = self.intrinsic("floor", near)
        above = self.compare("lt", self.number(0.5), self.instruction("fsub", near, whole))
        quotient = self.select(above, self.instruction("fadd", whole, self.number(1)), whole)
        # A quotient of zero has the sign of the ratio, and a remainder always that of the divisor.
        quotient = self.intrinsic("copysign", quotient, ratio)
        remainder = self.select(lower, self.instruction("fadd", remainder, b), remainder)
        return (
            self.select(self.compare("eq", b, zero), ratio, quotient),
            self.intrinsic("copysign", remainder, b),
        )
