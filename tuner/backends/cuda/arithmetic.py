"""The operations of the expression language as CUDA C."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from registry.target.instructions import DOTS, SWAPPED
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_half, limits

TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "unsigned short",  # Their bits
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
}
VECTOR_TYPES = TYPES | {"int8": "char", "uint8": "uchar", "int64": "longlong"}
VECTOR_TYPES |= {"uint32": "uint", "uint64": "ulonglong"}
VECTOR_TYPES |= dict.fromkeys(("uint16", "float16", "bfloat16"), "ushort")

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "bitand": "&",
    "bitor": "|",
    "bitxor": "^",
}
_TESTS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&&", "or": "||"}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}

# A program holds the helpers that it names.
HELPERS = {
    "tb_max": """\
template <class T> __device__ inline T tb_max(T a, T b) { return a > b || a != a ? a : b; }""",
    "tb_min": """\
template <class T> __device__ inline T tb_min(T a, T b) { return a < b || a != a ? a : b; }""",
    "tb_abs": """\
template <class T> __device__ inline T tb_abs(T a) { return a < 0 ? (T)(0ull - a) : a; }""",
    "tb_floordiv": """\
template <class T> __device__ inline T tb_floordiv(T a, T b) {
  if (b == 0) return 0;
  if (b < 0 && b + 1ull == 0) return (T)(0ull - a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}""",
    "tb_mod": """\
template <class T> __device__ inline T tb_mod(T a, T b) {
  if (b == 0 || (b < 0 && b + 1ull == 0)) return 0;
  const T r = a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}""",
    "tb_ffloordiv": """\
template <class T> __device__ inline T tb_ffloordiv(T a, T b) {
  if (b == 0) return a / b;
  const T r = fmod(a, b);
  const T q = (a - r) / b - (r != 0 && (r < 0) != (b < 0));
  return copysign(floor(q) + (q - floor(q) > (T)0.5), a / b);
}""",
    "tb_fmod": """\
template <class T> __device__ inline T tb_fmod(T a, T b) {
  const T r = fmod(a, b);
  return copysign(r != 0 && (r < 0) != (b < 0) ? r + b : r, b);
}""",
    "tb_saturate": """\
template <class T, class F> __device__ inline T tb_saturate(F a, T least, T most) {
  return a != a ? (T)0 : a <= (F)least ? least : a >= (F)most ? most : (T)a;
}""",
    "tb_shl": """\
template <class T> __device__ inline T tb_shl(T a, T n) {
  return (unsigned long long)n < 8 * sizeof(T) ? (T)((unsigned long long)a << n) : (T)0;
}""",
    "tb_shr": """\
template <class T> __device__ inline T tb_shr(T a, T n) {
  return (unsigned long long)n < 8 * sizeof(T) ? (T)(a >> n) : (T)-(a < 0);
}""",
    "tb_from_bfloat16": """\
__device__ inline float tb_from_bfloat16(unsigned a) { return __int_as_float(a << 16); }""",
    "tb_to_bfloat16": """\
__device__ inline unsigned short tb_to_bfloat16(float a) {
  const unsigned bits = __float_as_int(a);
  return a != a ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
    "tb_from_float16": """\
__device__ inline float tb_from_float16(unsigned short a) {
  float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r;
}""",
    "tb_to_float16": """\
__device__ inline unsigned short tb_to_float16(float a) {
  unsigned short r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(a)); return r;
}""",
    "tb_tf32": """\
__device__ inline float tb_tf32(float a) {
  return a != a ? a : __int_as_float((unsigned)__float_as_int(a) + 0x1000 & ~0x1fff);
}""",
    "tb_swizzle": """\
__device__ inline int tb_swizzle(int at, int mask) { return at ^ (at >> 3 & mask); }""",
    "tb_lane2": """\
template <class V> __device__ inline auto tb_lane2(V v, int i) { return i ? v.y : v.x; }""",
    "tb_lane4": """\
template <class V> __device__ inline auto tb_lane4(V v, int i) {
  return i < 2 ? (i ? v.y : v.x) : (i == 2 ? v.z : v.w);
}""",
    "tb_checked": """\
__device__ inline long long tb_checked(long long i, long long n, int* status) {
  if (i >= -n && i < n) return i < 0 ? i + n : i;
  *status = 1;
  return 0;
}""",
}


def literal(value: int | float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == "int64":
        return f"({value + 1}ll - 1)" if value == limits(dtype)[0] else _signed(f"{value}ll")
    if dtype == "uint64":
        return f"{value}ull"
    if is_half(dtype):
        return f"(unsigned short){np.array(value, dtype).view(np.uint16)}"
    if not is_float(dtype):
        return f"({TYPES[dtype]}){value}"
    if math.isfinite(value):
        return _signed(f"{value!r}f" if dtype == "float32" else repr(value))
    if dtype == "float32":
        return f"__int_as_float({struct.unpack('i', struct.pack('f', value))[0]})"
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', value))[0]}ll)"


def operation(name: str, args: Sequence[str], dtype: str) -> str:
    """`dtype` is that of the arguments, each of which is safe to use as an operand."""
    kind, listed = TYPES[dtype], ", ".join(args)
    if name in _TESTS:
        return f"({args[0]} {_TESTS[name]} {args[1]})"
    if name == "not":
        return f"!{args[0]}"
    if name == "tf32":
        return f"tb_tf32({listed})"
    if name == "bits":
        return f"{'__float_as_int' if dtype == 'float32' else '__double_as_longlong'}({listed})"
    if name == "word":
        return packed(args, dtype)
    if name in DOTS:
        return dot(name, args, "0")
    if name == "checked":
        return f"tb_checked({listed}, status)"
    if name in ("max", "min", "shl", "shr") or (
        name in ("abs", "floordiv", "mod") and not is_float(dtype)
    ):
        return f"tb_{name}<{kind}>({listed})"
    if name in ("floordiv", "mod"):
        return f"tb_f{name}<{kind}>({listed})"
    if not is_float(dtype):
        # Signed overflow is undefined in C, and ours wraps.
        unsigned = "unsigned long long" if ITEM_BYTES[dtype] == 8 else "unsigned"
        left, sign, right = ("0", "-", *args) if name == "neg" else (args[0], _INFIX[name], args[1])
        return f"({kind})(({unsigned}){left} {sign} ({unsigned}){right})"
    if name == "neg":
        return f"(-{args[0]})"
    if name in _INFIX:
        return f"({args[0]} {_INFIX[name]} {args[1]})"
    return f"{_FUNCTIONS.get(name, name)}{'f' if dtype == 'float32' else ''}({listed})"


def dot(name: str, words: Sequence[str], total: str) -> str:
    ordered = words[::-1] if name.endswith(SWAPPED) else words
    return f"tb_{name.removesuffix(SWAPPED)}({', '.join(ordered)}, {total})"


def packed(fields: Sequence[str], dtype: str) -> str:
    """Narrow values as one 32-bit word, the first in its lowest bits."""
    bits = 8 * ITEM_BYTES[dtype]
    parts = (f"((unsigned){x} & {(1 << bits) - 1}) << {bits * n}" for n, x in enumerate(fields))
    return f"(int)({' | '.join(parts)})"


def conversion(value: str, source: str, dtype: str) -> str:
    if is_half(source) or is_half(dtype):
        return f"tb_from_{source}({value})" if is_half(source) else f"tb_to_{dtype}({value})"
    if is_float(source) and not is_float(dtype) and dtype != "bool":
        least, most = (literal(limit, dtype) for limit in limits(dtype))
        return f"tb_saturate<{TYPES[dtype]}>({value}, {least}, {most})"
    return f"({TYPES[dtype]}){value}"


def _signed(text: str) -> str:
    return f"({text})" if text.startswith("-") else text
