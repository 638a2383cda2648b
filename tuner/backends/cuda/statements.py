"""Loop IR as the statements of a CUDA kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from registry.schedule.launch import size_of
from registry.workload.scalar.decide import conjuncts, decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Op,
    all_of,
    loads,
    substitute,
    unconditional,
    walk,
)
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.ranges import bounds
from tuner.backends.cuda.arithmetic import TYPES, VECTOR_TYPES, operation, packed
from tuner.backends.cuda.instructions import ordering
from tuner.backends.cuda.values import INT_MAX, Names, Values
from tuner.lower.gpu.instructions import BARRIER, Call, Sync
from tuner.lower.gpu.nests import is_vector, vectors_in
from tuner.lower.gpu.places import IN_BLOCK
from tuner.lower.ir import Block, Fold, For, If, Lanes, Store, expressions, leaves

Fixed = dict[Var, Index | int]


class Statements:
    def __init__(self, names: Names) -> None:
        self.names = names
        self._fixed: Fixed = {}  # The loops that are being unrolled here rather than by NVRTC.
        self._unrolled: list[Var] = []

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Sync():
                    yield ordering(statement.name)
                case Call():
                    yield self._call(statement)
                case For():
                    yield from self._for(statement)
                case If(condition, then, otherwise):
                    yield from self._if(condition, self.block(then), self.block(otherwise))
                case Store(lanes=None):
                    yield from self._scalar(statement, {}, {})
                case Store(lanes=Lanes() as lanes):
                    yield from self._lanes(statement, lanes)
                case Fold():
                    yield from self._shuffle(statement)
                case _:
                    raise AssertionError(f"a GPU has no {type(statement).__name__}")

    def _for(self, loop: For) -> Iterator[str]:
        if loop.kind == "unroll" and _selects_by(loop):
            for value in range(loop.extent.const):
                self._fixed[loop.var] = value
                yield from self.block(loop.body)
            del self._fixed[loop.var]
            return
        name, kind = self.names.of(loop.var, loop.var.name), "int"
        if loop.kind == "unroll":
            yield "#pragma unroll"
        elif BARRIER in loop.body:
            yield "#pragma unroll 1"
        if bounds(loop.extent)[1] > INT_MAX:
            kind = "long long"
        yield f"for ({kind} {name} = 0; {name} < {self.names.index(loop.extent)}; ++{name}) {{"
        outer = self._unrolled
        self._unrolled = [*outer, loop.var] if loop.kind == "unroll" else outer
        yield from indented(self.block(loop.body))
        self._unrolled = outer
        yield "}"

    def _if(self, test: Expr, then: Iterable[str], otherwise: Iterable[str] = ()) -> Iterator[str]:
        test = self._fix(test, {})
        if test is TRUE or test is FALSE:
            yield from then if test is TRUE else otherwise
            return
        values = Values(self.names, test)
        text = " && ".join(_bare(values.text(part)) for part in conjuncts(test))
        yield from (*values.lines, f"if ({text}) {{", *indented(then))
        if rest := list(indented(otherwise)):
            yield from ("} else {", *rest)
        yield "}"

    def _scalar(self, store: Store, lane: Fixed, known: dict[Expr, str]) -> Iterator[str]:
        def assignment() -> Iterator[str]:
            value = self._fix(store.value, lane)
            values = Values(self.names, value, self._parts_of_vectors(value) | known)
            text = _bare(values.text(values.root))
            yield from (*values.lines, f"{self._element(store.target, lane)} = {text};")

        return self._if(self._fix(store.mask, lane), assignment())

    def _parts_of_vectors(self, value: Expr) -> dict[Expr, str]:
        """Reads of shared memory that an unrolled loop takes through one aligned vector.

        NVRTC loads it once for all iterations. Left to itself, it often misses the alignment.
        """
        parts: dict[Expr, str] = {}
        for read, var in itertools.product(loads(value), self._unrolled):
            width = size_of(var.extent)
            if read.source.scope != IN_BLOCK or width not in (2, 4):
                continue
            if is_vector(read, Lanes(var, width)) and read.source.size % width == 0:
                kind, first = f"{VECTOR_TYPES[read.dtype]}{width}", self._element(read, {var: 0})
                vector = f"*(const {kind}*)&{first}"
                parts[read] = f"tb_lane{width}({vector}, {self.names.of(var, var.name)})"
        return parts

    def _call(self, statement: Call) -> str:
        value = self._fix(statement.value, {})
        assert isinstance(value, Op)

        def argument(node: Expr) -> str:
            match node:
                case Load():
                    return f"&{self._element(node, {})}"
                case Op("where", (test, then, otherwise)):
                    return f"{_test(self.names, test)} ? {argument(then)} : {argument(otherwise)}"
            assert isinstance(node, Index)
            return self.names.index(node)

        given = (statement.target, *(arg for arg in value.args if arg is not TRUE))
        return f"tb_{statement.name}({', '.join(map(argument, given))});"

    def _lanes(self, store: Store, lanes: Lanes) -> Iterator[str]:
        """Whole vectors where every lane is active and they are aligned; else lane by lane."""
        each: list[Fixed] = [{lanes.var: lane} for lane in range(lanes.width)]
        apart = (line for lane in each for line in self._scalar(store, lane, {}))
        values = [self._fix(store.value, lane) for lane in each]
        targets = [x for lane in each if isinstance(x := self._fix(store.target, lane), Load)]
        reads = vectors_in(x for x in unconditional(*values)[::-1] if isinstance(x, Load))
        writes = vectors_in(targets)
        if not reads and not writes:
            return apart
        everywhere = all_of([self._fix(store.mask, lane) for lane in each])
        return self._if(everywhere, self._vectors(targets, values, reads, writes), apart)

    def _vectors(
        self,
        targets: list[Load],
        values: list[Expr],
        reads: list[list[Load]],
        writes: list[list[Load]],
    ) -> Iterator[str]:
        """More than four narrow elements travel as 32-bit words."""
        known: dict[Expr, str] = {}
        for run in reads:
            name, (kind, each) = self.names.fresh("v"), _vector_of(run)
            yield f"const {kind} {name} = *(const {kind}*)&{self._element(run[0], {})};"
            for n, read in enumerate(run):
                field, shift = f"{name}.{'xyzw'[n // each]}", n % each * 32 // each
                known[read] = f"({TYPES[read.dtype]})({field} >> {shift})" if each > 1 else field
        parts, together = {}, {target for run in writes for target in run}
        for target, value in zip(targets, values, strict=True):
            own = Values(self.names, value, known)
            parts[target] = own.text(value)
            yield from own.lines
            if target not in together:
                yield f"{self._element(target, {})} = {_bare(parts[target])};"
        for run in writes:
            kind, each = _vector_of(run)
            fields = [parts[target] for target in run]
            if each > 1:
                starts = range(0, len(run), each)
                fields = [packed(fields[n : n + each], run[0].dtype) for n in starts]
            listed = ", ".join(map(_bare, fields))
            yield f"*({kind}*)&{self._element(run[0], {})} = make_{kind}({listed});"

    def _shuffle(self, fold: Fold) -> Iterator[str]:
        """A butterfly, which leaves the result in every lane."""
        own, dtype = self._element(fold.target, {}), fold.target.dtype
        for shift in reversed(range(fold.lanes.active.bit_length() - 1)):
            other = f"({TYPES[dtype]})__shfl_xor_sync(0xffffffffu, +{own}, {1 << shift})"
            yield f"{own} = {_bare(operation(fold.op, [own, other], dtype))};"

    def _element(self, access: Load, lane: Fixed) -> str:
        fixed = self._fix(access, lane)
        assert isinstance(fixed, Load)
        return Values(self.names, fixed).element(fixed)

    def _fix(self, expr: Expr, lane: Fixed) -> Expr:
        return decide(substitute(expr, self._fixed | lane))


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _vector_of(run: list[Load]) -> tuple[str, int]:
    """Its type, and the elements in each of that type's fields."""
    if len(run) <= 4:
        return f"{VECTOR_TYPES[run[0].dtype]}{len(run)}", 1
    each = 4 // ITEM_BYTES[run[0].dtype]
    return f"int{len(run) // each}", each


def _test(names: Names, test: Expr) -> str:
    """A condition on indices, as one expression."""
    return " && ".join(Values(names, part).text(part) for part in conjuncts(test))


def _selects_by(loop: For) -> bool:
    """Whether the loop picks among cases, as Winograd's do. Folding those here spares NVRTC
    a copy of every case in every iteration."""
    if BARRIER in loop.body:
        return False
    nodes = walk(*(expr for leaf in leaves(loop.body) for expr in expressions(leaf)))
    return any(isinstance(n, Op) and n.op == "eq" and n.vars == {loop.var} for n in nodes)


def _bare(text: str) -> str:
    """Without the parentheses around the whole of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text
