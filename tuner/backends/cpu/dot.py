"""The two operations of a tensorized stage: gathering bytes into words, and their dot product."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from registry.target import Target
from registry.target.instructions import SWAPPED, Instruction, of_operation
from registry.workload.scalar.dtypes import is_half, is_signed
from registry.workload.scalar.expr import Expr, Op, const, substitute, transform
from registry.workload.scalar.index import Index, Var
from tuner.backends.cpu.arithmetic import Arithmetic
from tuner.backends.cpu.text import FunctionText, literal, type_of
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


def dot(
    text: FunctionText, how: Instruction, total: str, pairs: Iterable[Sequence[str]], lanes: int
) -> str:
    """`total` plus the dot product of each pair, of which there are at most the instruction's
    `run`. It takes only whole vectors, so shorter ones are padded."""
    full, dtype = text.target.vector_bytes // 4, how.result
    words, whole, fields = type_of("int32", full), type_of(dtype, full), _fields(how.terms, full)
    fields = fields.replace("i16", "bfloat") if is_half(how.fields[0]) else fields
    halves, result = _fields(2, full), ""
    for pair in pairs:
        wide = (_resized(text, x, "int32", lanes, full) for x in pair)
        args = [(fields, text.value(f"bitcast {words} {x} to {fields}")) for x in wide]
        if how.accumulates:
            args.insert(0, (whole, _resized(text, total, dtype, lanes, full)))
        own = text.call(halves if how.most else whole, f"llvm.{how.intrinsic}", *args)
        result = text.value(f"add {halves} {result}, {own}") if result else own
    if how.most:
        widen, ones = of_operation("pmaddwd", text.target), (halves, literal(1, "int16", 2 * full))
        assert widen is not None
        result = text.call(whole, f"llvm.{widen.intrinsic}", (halves, result), ones)
    result = _resized(text, result, dtype, full, lanes)
    if how.accumulates:
        return result
    return Arithmetic(text, dtype, lanes).apply("add", [total, result])


def dots_in(node: Op, target: Target) -> tuple[Instruction, Expr, list[Sequence[Expr]]] | None:
    """If it adds dot products to something: their instruction, that total, and the factors of as
    many of the last as the instruction takes in one run."""
    rest: Expr = node
    found: list[Op] = []
    how = None
    while isinstance(rest, Op) and not (how and len(found) == how.run):
        total, last = rest.args if rest.op == "add" else (const(0, rest.dtype), rest)
        own = of_operation(last.op, target) if isinstance(last, Op) else None
        if not isinstance(last, Op) or own is None or how not in (None, own):
            break
        how, rest, found = own, total, [last, *found]
    if how is None:
        return None
    return how, rest, [x.args[:: -1 if x.op.endswith(SWAPPED) else 1] for x in found]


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
