"""The two operations of a tensorized stage: gathering bytes into words, and their dot product."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from registry.target.instructions import Instruction
from registry.workload.scalar.dtypes import is_half, is_signed
from registry.workload.scalar.expr import Expr, Op, substitute, transform
from registry.workload.scalar.index import Index, Var
from tuner.backends.cpu.arithmetic import Arithmetic
from tuner.backends.cpu.text import FunctionText, type_of
from tuner.lower.ir import Lanes


def word(text: FunctionText, fields: Sequence[str], dtype: str, lanes: int) -> str:
    """Bytes of `dtype`, lowest first, each widened to its share of 32 bits."""
    math, bits = Arithmetic(text, "int32", lanes), 32 // len(fields)
    total = math.number(0)
    for position, field in enumerate(fields):
        wide = Arithmetic(text, "int16" if is_half(dtype) else dtype, lanes).cast(field, "int32")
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
    full, dtype = text.target.vector_bytes // 4, how.result
    words, whole, fields = type_of("int32", full), type_of(dtype, full), _fields(how.terms, full)
    fields = fields.replace("i16", "bfloat") if is_half(how.fields[0]) else fields
    wide = (_resized(text, x, "int32", lanes, full) for x in (a, b))
    args = [(fields, text.value(f"bitcast {words} {x} to {fields}")) for x in wide]
    if how.accumulates:
        args.insert(0, (whole, _resized(text, total, dtype, lanes, full)))
    result = _resized(text, text.call(whole, f"llvm.{how.intrinsic}", *args), dtype, full, lanes)
    if how.accumulates:
        return result
    return Arithmetic(text, dtype, lanes).apply("add", [total, result])


def _fields(terms: int, lanes: int) -> str:
    return f"<{terms * lanes} x i{32 // terms}>"


def _resized(text: FunctionText, value: str, dtype: str, lanes: int, to: int) -> str:
    vector = type_of(dtype, lanes)
    if lanes == to:
        return value
    if lanes == 1:
        return text.splat(value, dtype, to)
    if to == 1:
        return text.value(f"extractelement {vector} {value}, i32 0")
    return text.shuffle(vector, value, "poison", [lane % lanes for lane in range(to)])


def as_one_run(word: Op, mask: Expr, lanes: Lanes) -> tuple[Expr, Expr, Lanes] | None:
    """If a word's fields are one expression at consecutive places: that expression and the mask,
    over lanes that count fields."""
    terms, lane = len(word.args), lanes.var
    field = _field_lane(lane, terms)

    def spread(node: Expr) -> Expr:
        if not isinstance(node, Index) or not (step := node.stride(lane)) or step % terms:
            return node
        return node.substitute({lane: 0}) + field.index * (step // terms)

    run = transform(word.args[0], spread)
    fields = (substitute(run, {field: lane.index * terms + n}) for n in range(terms))
    if field not in run.vars or lane in run.vars or word.args != tuple(fields):
        return None
    return run, substitute(mask, {lane: field.index // terms}), Lanes(field, lanes.active * terms)


@functools.lru_cache(maxsize=256)
def _field_lane(lane: Var, terms: int) -> Var:
    return Var("field", Lanes(lane, 0).width * terms)
