"""The two operations of a tensorized stage: gathering bytes into words, and their dot product."""

from __future__ import annotations

from collections.abc import Sequence

from registry.target.instructions import Instruction
from registry.workload.scalar.dtypes import is_signed
from tuner.backends.cpu.arithmetic import Arithmetic
from tuner.backends.cpu.text import FunctionText, type_of


def word(text: FunctionText, fields: Sequence[str], dtype: str, lanes: int) -> str:
    """Bytes of `dtype`, lowest first, each widened to its share of 32 bits."""
    math, bits = Arithmetic(text, "int32", lanes), 32 // len(fields)
    total = math.number(0)
    for position, field in enumerate(fields):
        wide = Arithmetic(text, dtype, lanes).cast(field, "int32")
        wide = math.instruction("and", wide, math.number((1 << bits) - 1))
        placed = math.instruction("shl", wide, math.number(position * bits))
        total = math.instruction("or", total, placed)
    return total


def words_of(text: FunctionText, run: str, dtype: str, terms: int, lanes: int) -> str:
    """The same, from one vector of all the bytes in order."""
    given, fields = type_of(dtype, terms * lanes), _fields(terms, lanes)
    if given != fields:
        run = text.value(f"{'sext' if is_signed(dtype) else 'zext'} {given} {run} to {fields}")
    return text.value(f"bitcast {fields} {run} to {type_of('int32', lanes)}")


def dot(text: FunctionText, how: Instruction, total: str, a: str, b: str, lanes: int) -> str:
    """`total + dot(a, b)`. The instruction takes only whole vectors, so shorter ones are padded."""
    full = text.target.vector_bytes // 4
    whole, fields = type_of("int32", full), _fields(how.terms, full)
    args = [
        (fields, text.value(f"bitcast {whole} {_resized(text, x, lanes, full)} to {fields}"))
        for x in (a, b)
    ]
    if how.accumulates:
        args.insert(0, (whole, _resized(text, total, lanes, full)))
    result = _resized(text, text.call(whole, f"llvm.{how.intrinsic}", *args), full, lanes)
    if how.accumulates:
        return result
    return Arithmetic(text, "int32", lanes).instruction("add", total, result)


def _fields(terms: int, lanes: int) -> str:
    return f"<{terms * lanes} x i{32 // terms}>"


def _resized(text: FunctionText, value: str, lanes: int, to: int) -> str:
    vector = type_of("int32", lanes)
    if lanes == to:
        return value
    if lanes == 1:
        return text.splat(value, "int32", to)
    if to == 1:
        return text.value(f"extractelement {vector} {value}, i32 0")
    return text.shuffle(vector, value, "poison", [lane % lanes for lane in range(to)])
