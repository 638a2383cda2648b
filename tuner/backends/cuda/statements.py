"""Loop IR as the statements of a CUDA kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from registry.schedule.launch import size_of
from registry.workload.scalar.decide import conjuncts, decide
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
from tuner.backends.cuda.arithmetic import TYPES, VECTOR_TYPES, operation
from tuner.backends.cuda.values import INT_MAX, Names, Values
from tuner.lower.gpu.barriers import Barrier
from tuner.lower.gpu.nests import is_vector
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
                case Barrier():
                    yield "__syncthreads();"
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
        elif any(isinstance(statement, Barrier) for statement in loop.body):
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

    def _lanes(self, store: Store, lanes: Lanes) -> Iterator[str]:
        """Whole vectors where every lane is active and they are aligned; else lane by lane."""
        each: list[Fixed] = [{lanes.var: lane} for lane in range(lanes.width)]
        apart = (line for lane in each for line in self._scalar(store, lane, {}))
        value = self._fix(store.value, {})
        reads = [x for x in unconditional(value) if isinstance(x, Load) and is_vector(x, lanes)]
        if not reads and not is_vector(store.target, lanes):
            return apart
        everywhere = all_of([self._fix(store.mask, lane) for lane in each])
        whole = self._vector(Store(store.target, value), reads, lanes, each)
        return self._if(everywhere, whole, apart)

    def _vector(
        self, store: Store, reads: list[Load], lanes: Lanes, each: list[Fixed]
    ) -> Iterator[str]:
        known: dict[Expr, str] = {}
        for read in reads:
            name, kind = self.names.fresh("v"), f"{VECTOR_TYPES[read.dtype]}{lanes.width}"
            yield f"const {kind} {name} = *(const {kind}*)&{self._element(read, each[0])};"
            for lane, field in zip(each, "xyzw", strict=False):
                known[self._fix(read, lane)] = f"{name}.{field}"
        if not is_vector(store.target, lanes):
            for lane in each:
                yield from self._scalar(store, lane, known)
            return
        parts = []
        for lane in each:
            values = Values(self.names, self._fix(store.value, lane), known)
            parts.append(_bare(values.text(values.root)))
            yield from values.lines
        kind = f"{VECTOR_TYPES[store.target.dtype]}{lanes.width}"
        first = self._element(store.target, each[0])
        yield f"*({kind}*)&{first} = make_{kind}({', '.join(parts)});"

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


def _selects_by(loop: For) -> bool:
    """Whether the loop picks among cases, as Winograd's do. Folding those here spares NVRTC
    a copy of every case in every iteration."""
    if any(isinstance(statement, Barrier) for statement in loop.body):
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
