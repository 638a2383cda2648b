"""A run of statements without branches, as LLVM IR in which each value is computed once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from registry.target import CACHE_LINE
from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    COMPARISONS,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    children,
    const,
    load,
    loads,
    op,
    unconditional,
)
from registry.workload.scalar.index import Index
from registry.workload.scalar.ranges import bounds
from tuner.backends.cpu import amx
from tuner.backends.cpu.access import BufferAccess, leading_mask
from tuner.backends.cpu.addressing import Addressing, fits_int32
from tuner.backends.cpu.arithmetic import Arithmetic
from tuner.backends.cpu.dot import as_one_run, dot, dots_in, word, words_of
from tuner.backends.cpu.text import literal, type_of, vector_literal
from tuner.backends.cpu.transpose import PIECE_BYTES, load_transposed, store_transposed
from tuner.lower.ir import Buffer, Fold, Hint, Lanes, Store
from tuner.lower.matrix_tiles import tile_operation
from tuner.lower.shared_wheres import is_where, shared_wheres
from tuner.runtime.program import BAD_INDEX

# The type and present value of each register, by its buffer and offset.
Registers: TypeAlias = dict[tuple[Buffer, int], tuple[str, str]]

_MOST_STRIDE = 4


def register_of(target: Load) -> tuple[Buffer, int]:
    (offset,) = target.indices
    assert isinstance(offset, Index)
    return target.source, offset.const


def _implied(mask: Expr) -> Iterator[Expr]:
    """The mask, and ever weaker ones: a value that was computed under any of them will do."""
    while isinstance(mask, Op) and mask.op == "and":
        yield mask
        mask = mask.args[0]
    yield from (mask, TRUE)


class BasicBlock:
    """A value is a vector if it depends on the statement's lane, and a scalar otherwise.

    In every method, `mask` is the condition under which the active lanes need the value.
    """

    def __init__(self, addressing: Addressing, registers: Registers) -> None:
        self.addressing, self.text, self.registers = addressing, addressing.text, registers
        self.lanes: Lanes | None = None
        self.written: set[Buffer] = set()
        self.reread: set[Buffer] = set()
        self._stores: list[Store] = []
        self._certain: dict[Lanes, set[Expr]] = {}
        self._block_values: dict[object, str] = {}
        self._statement_values: dict[object, str] = {}
        self._changes: dict[Expr, bool] = {}
        self._strided: dict[tuple[Buffer, Index, Lanes], dict[int, str]] = {}

    def emit(self, statements: Sequence[Store | Fold | Hint]) -> None:
        self.written = {s.target.source for s in statements if not isinstance(s, Hint)}
        self._stores = [s for s in statements if isinstance(s, Store)]
        self.reread = {read.source for read in loads(*(s.value for s in self._stores))}
        for statement in statements:
            self._statement_values = {}
            self.lanes = None if isinstance(statement, Hint) else statement.lanes
            if operation := tile_operation(statement):
                amx.emit(self.addressing, statement.target, operation)
            elif isinstance(statement, Store):
                self._store(statement)
            elif isinstance(statement, Fold):
                self._fold(statement)
            else:
                self._prefetch(*statement)
        self._flush_strided()

    def value(self, expr: Expr, mask: Expr = TRUE, width: int | None = None) -> str:
        own = self._width(expr)
        width = width or own
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype, width)
        lanes = self.lanes if width > 1 else None
        if is_where(expr):
            made = (m for m in _implied(mask) if (expr, m, width, lanes) in self._known(expr, m))
            mask = next(made, mask)
        key, known = (expr, mask, width, lanes), self._known(expr, mask)
        if key not in known:
            if width != own:
                known[key] = self.text.splat(self.value(expr, mask), expr.dtype, width)
            elif isinstance(expr, Index):
                known[key] = self._index(expr, "int64", width)
            elif isinstance(expr, Load):
                known[key] = self._load(expr, mask)
            else:
                known[key] = self._operation(expr, mask, width)
        return known[key]

    def _known(self, expr: Expr, mask: Expr) -> dict[object, str]:
        """A value lasts beyond its statement unless it, or its mask, reads what the run writes."""
        changes = self._is_changing(expr) or self._is_changing(mask)
        return self._statement_values if changes else self._block_values

    def _width(self, expr: Expr) -> int:
        return self.lanes.width if self.lanes and self.lanes.var in expr.vars else 1

    def _is_changing(self, expr: Expr) -> bool:
        if expr not in self._changes:
            reads_written = isinstance(expr, Load) and expr.source in self.written
            self._changes[expr] = reads_written or any(map(self._is_changing, children(expr)))
        return self._changes[expr]

    def _index(self, index: Index, dtype: str, width: int) -> str:
        if width == 1 or self.lanes is None:
            return self.addressing.scalar(index)
        return self.addressing.vector(index, self.lanes, dtype)

    def _operation(self, node: Op, mask: Expr, width: int) -> str:
        first = node.args[0]
        if node.op == "where":
            for shared in shared_wheres(node):
                self.value(shared, mask)
            then = self.value(node.args[1], op("and", mask, first), width)
            if node.args[2] is const(0, node.dtype) and self._is_vector_load(node.args[1]):
                return then  # Its mask has already put zeros in the other lanes.
            otherwise = self.value(node.args[2], op("and", mask, op("not", first)), width)
            condition = self.value(first, mask)
            return Arithmetic(self.text, node.dtype, width).select(
                condition, then, otherwise, self._width(first)
            )
        if node.op == "and" and width > 1 and (signs := self._signs(node)):
            return self._all_nonnegative(signs, width)
        if node.op == "checked":
            return self._checked(node, mask, width)
        if node.op == "apart":
            pointers = (self.addressing.pointer(x.source, Index({})) for x in loads(node))
            return self.text.value(f"icmp ne ptr {', '.join(pointers)}")
        if node.op == "word":
            return self._word(node, mask, width)
        if dots := dots_in(node, self.text.target):
            instruction, total, factors = dots
            pairs = ([self.value(x, mask, width) for x in pair] for pair in factors)
            return dot(self.text, instruction, self.value(total, mask, width), pairs, width)
        indices = [arg for arg in node.args if isinstance(arg, Index) and fits_int32(arg)]
        if width > 1 and node.op in COMPARISONS and len(indices) == 2:
            args = [self._index(index, "int32", width) for index in indices]
            return Arithmetic(self.text, "int32", width).compare(node.op, *args)
        math = Arithmetic(self.text, first.dtype, width)
        args = [self.value(arg, mask, width) for arg in node.args]
        return math.cast(args[0], node.dtype) if node.op == "cast" else math.apply(node.op, args)

    def _word(self, node: Op, mask: Expr, width: int) -> str:
        """Fields that are computed alike from consecutive elements are one long vector."""
        first, lanes = node.args[0], self.lanes
        if width > 1 and lanes and (found := as_one_run(node, mask, lanes)):
            run, mask, self.lanes = found
            value = self.value(run, mask)
            self.lanes = lanes
            return words_of(self.text, value, first.dtype, len(node.args), width)
        fields = [self.value(arg, mask, width) for arg in node.args]
        return word(self.text, fields, first.dtype, width)

    def _condition(self, mask: Expr, width: int) -> str:
        """A mask is a chain of `and`s, and each link is only read where those before it hold."""
        if not (isinstance(mask, Op) and mask.op == "and") or self._signs(mask):
            return self.value(mask, TRUE, width)
        before, last = mask.args
        sides = self._condition(before, width), self.value(last, before, width)
        return Arithmetic(self.text, "bool", width).instruction("and", *sides)

    def _is_vector_load(self, expr: Expr) -> bool:
        in_memory = isinstance(expr, Load) and expr.source.scope != "register"
        return in_memory and self._width(expr) > 1

    def _signs(self, condition: Expr) -> list[Index] | None:
        """The indices of a condition that asks only for each of them to be at least 0."""
        found = []
        for test in conjuncts(condition):
            match test:
                case Op("le", (Index(const=0) as zero, Index() as index)) if zero.is_const:
                    found.append(index)
                case _:
                    return None
        return found if condition.dtype == "bool" and all(map(fits_int32, found)) else None

    def _all_nonnegative(self, indices: list[Index], width: int, count: int | None = None) -> str:
        """One test of all their signs. Without mask registers, joining tests is far slower.

        With `count`, it also fails in the lanes from there on.
        """
        scalar, vector = Arithmetic(self.text, "int64", 1), Arithmetic(self.text, "int32", width)
        parts = [self._index(i, "int32", width) for i in indices if self._width(i) > 1]
        if fixed := [self.addressing.scalar(i) for i in indices if self._width(i) == 1]:
            joined = functools.reduce(functools.partial(scalar.instruction, "or"), fixed)
            parts.append(self.text.splat(scalar.cast(joined, "int32"), "int32", width))
        if count is not None and count < width:
            parts.append(vector_literal("i32", (-(lane >= count) for lane in range(width))))
        joined = functools.reduce(functools.partial(vector.instruction, "or"), parts)
        return vector.compare("le", vector.number(0), joined)

    def _mask(self, mask: Expr, width: int) -> str | None:
        """The mask for an access of this width, or None if it is always made in full."""
        if width == 1 and self._width(mask) == 1:
            return None if mask is TRUE else self._condition(mask, 1)
        assert self.lanes is not None
        count, full = self.lanes.active, self.lanes.width
        prefix = leading_mask(count, full) if count < full else None
        if mask is TRUE:
            return prefix
        logic = Arithmetic(self.text, "bool", full)
        if signs := self._signs(mask):
            lanes = self._all_nonnegative(signs, full, count)
        else:
            lanes = self._condition(mask, full)
            lanes = logic.instruction("and", lanes, prefix) if prefix else lanes
        if width > 1:
            return lanes
        return self.text.call("i1", f"llvm.vector.reduce.or.v{full}i1", (logic.type, lanes))

    def _load(self, node: Load, mask: Expr) -> str:
        buffer: Buffer = node.source
        width, (offset,) = self._width(node), node.indices
        if buffer.scope == "register":
            return self.registers[register_of(node)][1]
        if buffer.size == 0:
            return literal(0, buffer.dtype, width)
        if isinstance(buffer.size, Index) and not isinstance(offset, Index):
            # A bad index is replaced by 0, which an empty buffer does not have either.
            mask = op("and", mask, op("lt", Index({}), buffer.size))
        memory = BufferAccess(self.addressing, buffer, width)
        start, stride = self._along_lanes(offset)
        if width == 1 and start is not None:
            inside = min(bounds(start)[0], bounds(buffer.size - 1 - start)[0]) >= 0
            needed = None if inside else self._mask(mask, 1)
            value = memory.load(memory.pointer(start), needed)
        elif start is not None and stride == 1:
            whole = mask is TRUE and self.addressing.may_read(buffer, start, width)
            value = memory.load(memory.pointer(start), None if whole else self._mask(mask, width))
        elif start is not None and self.lanes and mask is TRUE and 1 < stride <= _MOST_STRIDE:
            value = memory.load_strided(start, stride, self.lanes.active)
        elif start is not None and mask is TRUE and (row := self._from_block(node, memory)):
            value = row
        elif width > 1 and (pointer := self._row_pointer(node, mask)):
            value = memory.load(pointer, self._mask(mask, width))
        else:
            access = memory.load if width == 1 else memory.gather
            value = access(self._pointers(node, mask), self._mask(mask, width))
        return Arithmetic(self.text, memory.dtype, width).cast(value, buffer.dtype)

    def _row_pointer(self, node: Load, mask: Expr) -> str | None:
        if (first := self._row_from_data(node.indices[0])) is None:
            return None
        base = self.addressing.pointer(node.source, Index({}))
        return self.addressing.advance(base, node.source, self.value(first, mask))

    def _row_from_data(self, offset: Expr) -> Expr | None:
        """The first lane's offset, if data picks a row and the lanes run along it."""
        if isinstance(offset, Index):
            start, stride = self._along_lanes(offset)
            return start if stride == 1 else None
        if isinstance(offset, Op) and offset.op == "add":
            for row, rest in (offset.args, offset.args[::-1]):
                if self._width(row) == 1 and (first := self._row_from_data(rest)) is not None:
                    return op("add", row, first)
        return None

    def _from_block(self, node: Load, memory: BufferAccess) -> str | None:
        """A strided vector, if its neighbours are read too: they are then loaded together."""
        lanes, (offset,), size = self.lanes, node.indices, PIECE_BYTES // memory.align
        if lanes is None or node.source in self.written or memory.width < size:
            return None
        assert isinstance(offset, Index)
        if (node, lanes) not in self._block_values:
            certain = self._certain_reads(lanes)
            blocks = (
                [load(node.source, (offset + n,)) for n in range(-back, size - back)]
                for back in range(size)
            )
            block = next((block for block in blocks if certain.issuperset(block)), None)
            if block is None:
                return None
            start, stride = self._along_lanes(block[0].indices[0])
            assert start is not None
            rows = load_transposed(memory, start, stride, lanes.active)
            self._block_values.update(
                ((read, lanes), row) for read, row in zip(block, rows, strict=True)
            )
        return self._block_values[node, lanes]

    def _certain_reads(self, lanes: Lanes) -> set[Expr]:
        """What the statements with these lanes evaluate under no condition."""
        if lanes not in self._certain:
            values = (s.value for s in self._stores if s.lanes == lanes and s.mask is TRUE)
            self._certain[lanes] = set(unconditional(*values))
        return self._certain[lanes]

    def _along_lanes(self, offset: Expr) -> tuple[Index | None, int]:
        """The offset of the first lane and the step to the next, if there is a regular step."""
        if not isinstance(offset, Index):
            return None, 0
        if self.lanes is None:
            return offset, 0
        stride = offset.stride(self.lanes.var)
        return (None, 0) if stride is None else (offset.partition({self.lanes.var})[0], stride)

    def _pointers(self, node: Load, mask: Expr) -> str:
        (offset,), width = node.indices, self._width(node)
        if isinstance(offset, Index) and self.lanes:
            start, moving = offset.partition({self.lanes.var})
            dtype = "int32" if fits_int32(moving) else "int64"
            steps = self._index(moving, dtype, width)
            steps = Arithmetic(self.text, dtype, width).cast(steps, "int64")
        else:
            start, steps = Index({}), self.value(offset, mask)
        base = self.addressing.pointer(node.source, start)
        return self.addressing.advance(base, node.source, steps, width)

    def _checked(self, node: Op, mask: Expr, width: int) -> str:
        math = Arithmetic(self.text, "int64", width)
        index, size = (self.value(arg, mask, width) for arg in node.args)
        negative = math.compare("lt", index, math.number(0))
        index = math.select(negative, math.instruction("add", index, size), index)
        outside = bad = math.instruction("icmp uge", index, size)
        logic = Arithmetic(self.text, "bool", width)
        if (needed := self._mask(mask, width)) is not None:
            bad = logic.instruction("and", bad, needed)
        if width > 1:
            bad = self.text.call("i1", f"llvm.vector.reduce.or.v{width}i1", (logic.type, bad))
        ignored = self.text.hoisted("ignored", 0, lambda: self.text.value("alloca i32"))
        status = self.text.value(f"select i1 {bad}, ptr %workspace, ptr {ignored}")
        self.text.line(f"store i32 {BAD_INDEX}, ptr {status}")
        return math.select(outside, math.number(0), index)

    def _store(self, store: Store) -> None:
        buffer: Buffer = store.target.source
        width = self.lanes.width if self.lanes else 1
        value = self.value(store.value, store.mask, width)
        math = Arithmetic(self.text, buffer.dtype, width)
        if buffer.scope == "register":
            key = register_of(store.target)
            if store.keep and (mask := self._mask(store.mask, width)) is not None:
                value = math.select(mask, value, self.registers[key][1])
            self.registers[key] = math.type, value
            return
        memory = BufferAccess(self.addressing, buffer, width)
        value = math.cast(value, memory.dtype)
        start, stride = self._along_lanes(store.target.indices[0])
        if start is None and width == 1:
            memory.store(self._pointers(store.target, TRUE), value)
        elif start is None and (pointer := self._row_pointer(store.target, store.mask)):
            memory.store(pointer, value, self._mask(store.mask, width))
        elif start is None or (store.mask is not TRUE and stride != 1):
            pointers = self._pointers(store.target, store.mask)
            memory.scatter(pointers, value, self._mask(store.mask, width))
        elif self.lanes is None or store.mask is not TRUE:
            memory.store(memory.pointer(start), value, self._mask(store.mask, width))
        elif stride == 1:
            memory.store_leading(start, value, self.lanes.active)
        elif buffer in self.reread:
            store_transposed(memory, start, stride, [value], self.lanes.active)
        else:
            family = (buffer, Index({**start.terms, self.lanes.var: stride}), self.lanes)
            self._strided.setdefault(family, {})[start.const] = value

    def _flush_strided(self) -> None:
        """Strided vectors at neighbouring offsets are stored together, as a transposed block."""
        for (buffer, offset, lanes), values in self._strided.items():
            memory = BufferAccess(self.addressing, buffer, lanes.width)
            start, stride = offset.partition({lanes.var})[0], offset.terms[lanes.var]
            for _, pairs in itertools.groupby(enumerate(sorted(values)), lambda p: p[1] - p[0]):
                run = [at for _, at in pairs]
                for first in range(0, len(run), lanes.width):
                    rows = [values[at] for at in run[first : first + lanes.width]]
                    store_transposed(memory, start + run[first], stride, rows, lanes.active)

    def _fold(self, fold: Fold) -> None:
        dtype, width = fold.value.dtype, fold.lanes.width
        value = self.value(fold.value, TRUE, width)
        while width > 1:
            vector, width = type_of(dtype, width), width // 2
            if width == 1:
                halves = [
                    self.text.value(f"extractelement {vector} {value}, i32 {n}") for n in (0, 1)
                ]
            else:
                picks = [list(range(at, at + width)) for at in (0, width)]
                halves = [self.text.shuffle(vector, value, "poison", half) for half in picks]
            value = Arithmetic(self.text, dtype, width).apply(fold.op, halves)
        self.registers[register_of(fold.target)] = type_of(dtype), value

    def _prefetch(self, target: Load, near: bool) -> None:
        (offset,) = target.indices
        assert isinstance(offset, Index)
        line = offset.const * ITEM_BYTES[target.dtype] // CACHE_LINE
        key = (target.source, Index(offset.terms), line)
        if key not in self._block_values:
            pointer = self.addressing.pointer(target.source, offset)
            into_l1_or_l2 = ("i32", "0"), ("i32", "3" if near else "2"), ("i32", "1")
            self._block_values[key] = self.text.call(
                "void", "llvm.prefetch.p0", ("ptr", pointer), *into_l1_or_l2
            )
