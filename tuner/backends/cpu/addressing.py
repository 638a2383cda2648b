"""Index arithmetic and addresses in 64 bits, each computed as far out of the loops as can be."""

from __future__ import annotations

from collections.abc import Callable

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Atom, Index, Term, Var
from registry.workload.scalar.ranges import bounds
from tuner.backends.cpu.arithmetic import Arithmetic
from tuner.backends.cpu.text import FunctionText, type_of, vector_literal
from tuner.lower.ir import Buffer, Lanes


class Addressing:
    def __init__(
        self, text: FunctionText, base: Callable[[Buffer], str], slack: frozenset[Buffer]
    ) -> None:
        self.text, self.base, self.slack = text, base, slack

    def may_read(self, buffer: Buffer, start: Index, count: int) -> bool:
        """Whether `count` elements can be read from `start` on, if the first can."""
        return buffer in self.slack or bounds(buffer.size - start - count)[0] >= 0

    def scalar(self, index: Index) -> str:
        if index.is_const:
            return str(index.const)
        depth = self.text.depth(index.vars)
        return self.text.hoisted(index, depth, lambda: self._sum(index, depth))

    def pointer(self, buffer: Buffer, offset: Index) -> str:
        """The constant is added last and on the spot, where it folds into the instruction."""
        moving = self._moving_pointer(buffer, Index(offset.terms))
        return self.advance(moving, buffer, str(offset.const)) if offset.const else moving

    def advance(self, pointer: str, buffer: Buffer, count: str, lanes: int = 1) -> str:
        element = f"i{8 * ITEM_BYTES[buffer.dtype]}"
        return self.text.value(
            f"getelementptr {element}, ptr {pointer}, {type_of('int64', lanes)} {count}"
        )

    def vector(self, index: Index, lanes: Lanes, dtype: str = "int64") -> str:
        """Narrower than 64 bits only for an index that `fits_int32`."""
        width = lanes.width
        math = Arithmetic(self.text, dtype, width)
        fixed, moving = index.partition({lanes.var})
        start = Arithmetic(self.text, "int64", 1).cast(self.scalar(fixed), dtype)
        total = self.text.splat(start, dtype, width)
        for term, coefficient in moving.terms.items():
            if isinstance(term, Var):
                part = vector_literal(type_of(dtype), (coefficient * n for n in range(width)))
            else:
                part = _apply(term, [self.vector(arg, lanes, dtype) for arg in term.args], math)
                part = math.instruction("mul", part, math.number(coefficient))
            total = math.instruction("add", total, part)
        return total

    def _outer_and_last(self, index: Index) -> tuple[Index, Index]:
        return index.partition(set(self.text.scopes[self.text.depth(index.vars)].vars))

    def _moving_pointer(self, buffer: Buffer, offset: Index) -> str:
        if offset.is_const:
            return self.text.hoisted(buffer, 0, lambda: self.base(buffer))

        def emit() -> str:
            outer, last = self._outer_and_last(offset)
            moved = self.advance(self._moving_pointer(buffer, outer), buffer, self.scalar(last))
            # LLVM's loop strength reduction cannot see through this. It still steps the pointer,
            # but no longer weighs each access made from it, which took 40% of its time.
            return self.text.value(f"freeze ptr {moved}")

        return self.text.hoisted((buffer, offset), self.text.depth(offset.vars), emit)

    def _sum(self, index: Index, depth: int) -> str:
        outer, last = self._outer_and_last(index)
        total = self.scalar(outer)
        for term, coefficient in last.terms.items():
            part = self._term(term, depth)
            part = part if coefficient == 1 else self.text.value(f"mul i64 {part}, {coefficient}")
            total = part if total == "0" else self.text.value(f"add i64 {total}, {part}")
        return total

    def _term(self, term: Term, depth: int) -> str:
        if isinstance(term, Var):
            return self.text.scopes[depth].vars[term]
        math = Arithmetic(self.text, "int64", 1)
        return self.text.hoisted(
            term, depth, lambda: _apply(term, [self.scalar(arg) for arg in term.args], math)
        )


def fits_int32(index: Index) -> bool:
    """Whether the index and all its parts stay far inside 32 bits."""
    parts = [Index({term: c}) for term, c in index.terms.items()]
    atoms = [term for term in index.terms if isinstance(term, Atom)]
    reach = abs(index.const) + sum(max(map(abs, bounds(part))) for part in parts)
    return reach < 1 << 30 and all(fits_int32(arg) for atom in atoms for arg in atom.args)


def _apply(atom: Atom, args: list[str], math: Arithmetic) -> str:
    if atom.op in ("div", "mod"):
        if bounds(atom.args[0])[0] >= 0 and bounds(atom.args[1])[0] > 0:
            return math.instruction("udiv" if atom.op == "div" else "urem", *args)
        return math.apply("floordiv" if atom.op == "div" else "mod", args)
    result = args[0]
    for arg in args[1:]:
        result = math.apply(atom.op, (result, arg))
    return result
