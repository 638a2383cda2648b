"""The transcendental functions as inline LLVM IR, for scalars and vectors.

The float32 coefficients minimise the greatest relative error (Lawson's iteration); the float64
ones are a Chebyshev fit. Each list starts with its constant term.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.cpu.text import FunctionText


@dataclass(frozen=True)
class _Exp:
    lowest: float  # Just past underflow.
    highest: float  # Just past overflow.
    ln2: tuple[float, float]  # The first part has so few bits that its multiples are exact.
    series: tuple[float, ...]  # exp(r) for |r| <= ln(2) / 2


@dataclass(frozen=True)
class _Sigmoid:
    """x P(x²) / Q(x²), which rounds to ±1 from `edge` on."""

    edge: float
    numerator: tuple[float, ...]
    denominator: tuple[float, ...]


# fmt: off
_EXP = {
    "float32": _Exp(
        -104.0, 89.0, (0.693359375, -2.1219444e-4),
        (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283),
    ),
    "float64": _Exp(
        -745.2, 710.0, (0.6931471803691238, 1.9082149292705877e-10),
        (1.0, 1.0, 0.5000000000000001, 0.16666666666666669, 0.04166666666662404,
         0.008333333333330055, 0.0013888888917258759, 0.00019841269863088255,
         2.4801521225986432e-05, 2.7557268406190795e-06, 2.7620121717381933e-07,
         2.51004110820149e-08),
    ),
}
_SIGMOIDS = {
    "tanh": _Sigmoid(
        9.0,
        (1.0, 0.1338398, 0.0034989964, 2.0661268e-05, 1.3419831e-08),
        (1.0, 0.467173, 0.025890207, 0.0003291039, 7.804733e-07),
    ),
    "erf": _Sigmoid(
        3.875,
        (1.1283792, 0.18828681, 0.05250913, 0.0036849335, 0.0002848964, 2.0913274e-06),
        (1.0, 0.5001978, 0.113269724, 0.014807371, 0.0011462917, 3.8517068e-05),
    ),
}
# (log(1 + f) - f) / f² for 1 + f from √½ to √2
_LOG = (
    -0.4999999, 0.3333395, -0.25001752, 0.19962044, -0.16570602, 0.14918424, -0.14306915,
    0.087325856,
)
# fmt: on
_SQRT_HALF_BITS = 0x3F3504F3
# 1 / π, 28 bits at a time: a float32 times any of them is exact in float64.
_INVERSE_PI = (0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F)
# π, in parts that a float32 multiplies exactly by up to 2¹² halves, and then the rest.
_PI = (3.140625, 0.0009675025939941406, 1.5099067240953445e-07, 5.126688136514179e-12)
_NEAR = 6000.0  # The largest angle for which that is enough

_Operand = str | float


def emit(name: str, x: str, dtype: str, lanes: int, builder: FunctionText) -> str:
    """Append `name(x)` to `builder` and return its operand. One lane means a scalar."""
    ops = _Ops(builder, dtype, lanes)
    if name == "exp":
        return _exp(ops, x)
    if name == "decay":
        return _decay(ops, x) if dtype == "float32" else _exp(ops, x)
    if dtype == "float64":
        return _from_libm(ops, name, x)
    if name == "log":
        return _log(ops, x)
    if name in ("sin", "cos"):
        return _sine(ops, x, 0.5 if name == "cos" else 0.0)
    return _sigmoid(ops, x, _SIGMOIDS[name])


class _Ops:
    """Instructions on one floating-point type, and on the integers of its width."""

    def __init__(self, builder: FunctionText, dtype: str, lanes: int) -> None:
        self.builder, self.dtype, self.lanes = builder, dtype, lanes
        self.value = builder.value
        self.bits, self.fraction_bits, self._element = {
            "float32": (32, 23, "float"),
            "float64": (64, 52, "double"),
        }[dtype]
        self.real = self._vector(self._element)
        self.whole = self._vector(f"i{self.bits}")
        self.mask = self._vector("i1")
        self.suffix = f"v{lanes}f{self.bits}" if lanes > 1 else f"f{self.bits}"

    def _vector(self, element: str) -> str:
        return f"<{self.lanes} x {element}>" if self.lanes > 1 else element

    def operand(self, x: _Operand) -> str:
        if isinstance(x, str):
            return x
        if self.bits == 32:
            (x,) = struct.unpack("f", struct.pack("f", x))
        text = "0x" + struct.pack(">d", x).hex().upper()
        return f"splat ({self._element} {text})" if self.lanes > 1 else text

    def arithmetic(self, op: str, a: _Operand, b: _Operand) -> str:
        return self.value(f"{op} {self.real} {self.operand(a)}, {self.operand(b)}")

    def compare(self, how: str, a: _Operand, b: _Operand) -> str:
        return self.arithmetic(f"fcmp {how}", a, b)

    def integer(self, op: str, a: str, b: str | int) -> str:
        if isinstance(b, int) and self.lanes > 1:
            b = f"splat (i{self.bits} {b})"
        return self.value(f"{op} {self.whole} {a}, {b}")

    def to_bits(self, x: str) -> str:
        return self.value(f"bitcast {self.real} {x} to {self.whole}")

    def from_bits(self, x: str) -> str:
        return self.value(f"bitcast {self.whole} {x} to {self.real}")

    def select(self, mask: str, a: _Operand, b: _Operand) -> str:
        return self.value(f"select {self.mask} {mask}, {self._typed(a, b)}")

    def at_most(self, x: str, limit: float) -> str:
        """Written so that it keeps a NaN and is one instruction on x86."""
        return self.select(self.compare("olt", limit, x), limit, x)

    def at_least(self, x: str, limit: float) -> str:
        return self.select(self.compare("ogt", limit, x), limit, x)

    def fma(self, a: _Operand, b: _Operand, c: _Operand) -> str:
        return self.value(f"call {self.real} @llvm.fmuladd.{self.suffix}({self._typed(a, b, c)})")

    def polynomial(self, x: str, coefficients: Sequence[float]) -> str:
        total = self.operand(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def _typed(self, *operands: _Operand) -> str:
        return ", ".join(f"{self.real} {self.operand(x)}" for x in operands)


def _exp(ops: _Ops, x: str) -> str:
    """exp(n ln 2 + r) = 2ⁿ exp(r)"""
    fit = _EXP[ops.dtype]
    wanted = ops.compare("uge", x, fit.lowest)
    x = ops.at_most(x, fit.highest)
    # Adding this rounds to an integer, and leaves n plus twice the exponent's bias in the low bits.
    bias = (1 << ops.bits - ops.fraction_bits - 2) - 1
    shifter = 1.5 * 2.0**ops.fraction_bits + 2 * bias
    shifted = ops.fma(x, 1 / math.log(2), shifter)
    n = ops.arithmetic("fsub", shifted, shifter)
    r = ops.fma(n, -fit.ln2[1], ops.fma(n, -fit.ln2[0], x))
    result = ops.polynomial(r, fit.series)
    if ops.builder.target.isa == "avx512" and ops.lanes * ops.bits in (128, 256, 512):
        return _scale_or_zero(ops, result, n, wanted)
    # 2ⁿ itself is out of range for the largest and the least results, so it comes in two halves.
    both = ops.to_bits(shifted)
    half = ops.integer("lshr", both, 1)
    for exponent in (half, ops.integer("sub", both, half)):
        scale = ops.from_bits(ops.integer("shl", exponent, ops.fraction_bits))
        result = ops.arithmetic("fmul", result, scale)
    return ops.select(wanted, result, 0.0)


def _decay(ops: _Ops, x: str) -> str:
    """`exp` in float32 for x <= 0, in two thirds of the instructions. Where the result would be
    under 2⁻¹²⁶·⁵, the exponent's field is 0, and so is the result."""
    x, shifter = ops.at_least(x, -88.0), 1.5 * 2.0**23 + 127
    shifted = ops.fma(x, 1 / math.log(2), shifter)
    r = ops.fma(ops.arithmetic("fsub", shifted, shifter), -math.log(2), x)
    scale = ops.from_bits(ops.integer("shl", ops.to_bits(shifted), 23))
    return ops.arithmetic("fmul", ops.polynomial(r, _EXP["float32"].series), scale)


def _scale_or_zero(ops: _Ops, x: str, n: str, wanted: str) -> str:
    """`x` times 2ⁿ in the wanted lanes, as one AVX-512 instruction."""
    width, mask_bits = ops.lanes * ops.bits, max(ops.lanes, 8)
    mask = ops.value(f"bitcast {ops.mask} {wanted} to i{ops.lanes}")
    if ops.lanes < mask_bits:
        mask = ops.value(f"zext i{ops.lanes} {mask} to i{mask_bits}")
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if ops.bits == 32 else 'pd'}.{width}"
    current_rounding = ", i32 4" if width == 512 else ""
    return ops.value(
        f"call {ops.real} @{name}({ops.real} {x}, {ops.real} {n}, {ops.real} zeroinitializer, "
        f"i{mask_bits} {mask}{current_rounding})"
    )


def _log(ops: _Ops, x: str) -> str:
    """log(2ⁿ (1 + f)) = n ln 2 + log(1 + f), for float32."""
    denormal = ops.compare("olt", x, 2.0**-126)
    bits = ops.to_bits(ops.arithmetic("fmul", x, ops.select(denormal, 2.0**23, 1.0)))
    exponent = ops.integer("ashr", ops.integer("sub", bits, _SQRT_HALF_BITS), 23)
    mantissa = ops.from_bits(ops.integer("sub", bits, ops.integer("shl", exponent, 23)))
    f = ops.arithmetic("fsub", mantissa, 1.0)
    n = ops.value(f"sitofp {ops.whole} {exponent} to {ops.real}")
    n = ops.arithmetic("fsub", n, ops.select(denormal, 23.0, 0.0))
    series = ops.fma(ops.polynomial(f, _LOG), ops.arithmetic("fmul", f, f), f)
    result = ops.fma(n, math.log(2), series)
    result = ops.select(ops.compare("olt", x, math.inf), result, x)
    not_positive = ops.select(ops.compare("oeq", x, 0.0), -math.inf, math.nan)
    return ops.select(ops.compare("ogt", x, 0.0), result, not_positive)


def _sigmoid(ops: _Ops, x: str, fit: _Sigmoid) -> str:
    # Past the edge the ratio stands still and the product passes ±1, where it is cut off.
    square = ops.at_most(ops.arithmetic("fmul", x, x), fit.edge**2)
    ratio = ops.arithmetic(
        "fdiv", ops.polynomial(square, fit.numerator), ops.polynomial(square, fit.denominator)
    )
    return ops.at_least(ops.at_most(ops.arithmetic("fmul", x, ratio), 1.0), -1.0)


def _sine(ops: _Ops, x: str, lead: float) -> str:
    """sin(x + lead π) for float32. The rare vector with a large angle takes a detour."""
    text, shifter = ops.builder, 1.5 * 2.0**23  # Adding that leaves an integer in the low bits.
    shifted = ops.arithmetic("fadd", ops.fma(x, 1 / math.pi, lead), shifter)
    halves = ops.arithmetic("fsub", shifted, shifter)
    halves, rest = ops.arithmetic("fsub", halves, lead) if lead else halves, x
    for part in _PI:
        rest = ops.fma(halves, -part, rest)
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    size = ops.arithmetic("fmul", ops.polynomial(ops.arithmetic("fmul", rest, rest), terms), rest)
    bits = ops.to_bits(ops.at_least(ops.at_most(size, 1.0), -1.0))
    near = ops.from_bits(ops.integer("xor", bits, ops.integer("shl", ops.to_bits(shifted), 31)))

    is_far = any_far = ops.compare("ogt", ops.arithmetic("fmul", x, x), _NEAR**2)
    if ops.lanes > 1:
        any_far = text.call("i1", f"llvm.vector.reduce.or.v{ops.lanes}i1", (ops.mask, is_far))
    detour, direct, join = (text.name(label) for label in ("far", "near", "sine"))
    text.line(f"br i1 {any_far}, label %{detour}, label %{direct}")
    text.label(detour)
    far = ops.value(f"call {ops.real} @{_far_sine_function(ops, lead)}({ops.real} {x})")
    mixed = ops.select(is_far, far, near)  # So that no result depends on its neighbours
    text.line(f"br label %{join}")
    text.label(direct)
    text.line(f"br label %{join}")
    text.label(join)
    return ops.value(f"phi {ops.real} [{mixed}, %{detour}], [{near}, %{direct}]")


def _far_sine_function(ops: _Ops, lead: float) -> str:
    """Its symbol."""
    symbol = f"far.{'cos' if lead else 'sin'}.{ops.suffix}"
    body = FunctionText(ops.builder.target, ops.builder.declarations)
    body.line(f"ret {ops.real} {_far_sine(_Ops(body, ops.dtype, ops.lanes), '%x', lead)}")
    head = f"define internal {ops.real} @{symbol}({ops.real} %x) cold noinline nounwind {{"
    body.declare("\n".join([head, *body.scope.lines, "}"]))
    return symbol


def _far_sine(narrow: _Ops, x: str, lead: float) -> str:
    """Whole turns are taken off exactly, however many there are."""
    ops = _Ops(narrow.builder, "float64", narrow.lanes)
    angle = ops.value(f"fpext {narrow.real} {x} to {ops.real}")

    def nearest(value: str) -> str:
        return ops.value(f"call {ops.real} @llvm.roundeven.{ops.suffix}({ops.real} {value})")

    def within_a_turn(halves: str) -> str:
        return ops.fma(nearest(ops.arithmetic("fmul", halves, 0.5)), -2.0, halves)

    # The coarse sum is exact, so the fine one keeps its digits where that cancels.
    coarse, fine = ops.operand(lead), ops.operand(0.0)
    for position, digits in enumerate(_INVERSE_PI, 1):
        part = within_a_turn(ops.arithmetic("fmul", angle, digits * 2.0 ** (-28 * position)))
        high = ops.arithmetic("fsub", ops.arithmetic("fadd", part, 6144.0), 6144.0)
        coarse = ops.arithmetic("fadd", coarse, high)
        fine = ops.arithmetic("fadd", fine, ops.arithmetic("fsub", part, high))
    halves = nearest(coarse)
    rest = ops.arithmetic("fadd", ops.arithmetic("fsub", coarse, halves), fine)
    terms = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]
    series = ops.polynomial(ops.arithmetic("fmul", rest, rest), terms)
    signed = ops.select(
        ops.compare("oeq", within_a_turn(halves), 0.0), rest, ops.arithmetic("fmul", rest, -1.0)
    )
    wide = ops.arithmetic("fmul", series, signed)
    return ops.value(f"fptrunc {ops.real} {wide} to {narrow.real}")


def _from_libm(ops: _Ops, name: str, x: str) -> str:
    """One call of the C library for each float64 lane."""
    ops.builder.declare(f"declare double @{name}(double) nounwind willreturn memory(none)")
    if ops.lanes == 1:
        return ops.value(f"call double @{name}(double {x})")
    result = "poison"
    for lane in range(ops.lanes):
        element = ops.value(f"extractelement {ops.real} {x}, i32 {lane}")
        element = ops.value(f"call double @{name}(double {element})")
        result = ops.value(f"insertelement {ops.real} {result}, double {element}, i32 {lane}")
    return result
