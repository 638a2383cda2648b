"""The nest of a product on AMX: sums in tile registers, and a write-back from a small buffer.

To other passes an AMX instruction is a store, whose value names the instruction and its arguments.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from registry.schedule.matrix_tile import MatrixTile
from registry.schedule.plan import undecided
from registry.target import Target
from registry.target.instructions import TILE_REGISTERS, TILE_SIDE
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Op,
    children,
    const,
    op,
    substitute,
)
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds
from tuner.lower.constants import touched
from tuner.lower.elementwise import elementwise
from tuner.lower.ir import Block, Buffer, For, Hint, If, Parallel, Statement, Store, forks
from tuner.lower.levels import Guards, Level, holds, nest, vector_level, when
from tuner.lower.reduction import Reduction

_PREFIX = "amx."
CONFIGURE, RESTORE = f"{_PREFIX}configure", f"{_PREFIX}restore"


def tile_operation(statement: Statement) -> Op | None:
    value = statement.value if isinstance(statement, Store) else None
    return value if isinstance(value, Op) and value.op.startswith(_PREFIX) else None


def split_configuration(block: Block) -> tuple[Block, Block, Block]:
    """If the whole block runs under one configuration: its start, the rest, and its end."""
    match block[0], block[-1]:
        case Store(ours, Op(first)), Store(same, Op(last)) if same is ours:
            if (first, last) == (CONFIGURE, RESTORE):
                return block[:1], block[1:-1], block[-1:]
    return (), block, ()


def on_tiles(
    plain: Reduction,
    tile: MatrixTile,
    levels: Sequence[Level],
    guards: Guards,
    target: Target,
    lanes: int,
) -> Block:
    """The whole nest of a stage, over its `levels`, of which `plain` has the innermost."""
    around = levels[: -len(plain.levels)]
    product = _TiledProduct(
        **vars(plain), tile=tile, around=around, l1=target.caches.l1, lanes=lanes
    )
    return product.configured(nest(around, guards, product.build, plain.levels))


class _FactorTile(NamedTuple):
    """One tile of a factor: its register, where it is along its side, and its two loops."""

    register: int
    at: dict[Var, Index]
    down: Var
    across: Var


@dataclass(frozen=True)
class _TiledProduct(Reduction):
    tile: MatrixTile
    around: Sequence[Level]
    l1: int
    lanes: int

    def configured(self, block: Block) -> Block:
        """The block with the tiles' shapes set in each thread that uses them. Other code on that
        thread may count on its own shapes, so those are restored afterwards."""
        shapes = {part.register: (part.down, part.across) for side in self._parts for part in side}
        shapes |= {register: (a.down, b.across) for register, a, b in self._pairs}
        sizes = [as_index(Level(var).extent) for n in sorted(shapes) for var in shapes[n]]
        result: list[Statement] = []
        for forking, group in itertools.groupby(block, forks):
            run = list(group)
            if forking:
                result += map(self._configured_inside, run)
            elif self._registers in touched([run]):
                result += [self._do("configure", 0, *sizes), *run, self._do("restore", 0)]
            else:
                result += run
        return result

    def _configured_inside(self, statement: Statement) -> Statement:
        if isinstance(statement, If):
            return If(statement.condition, *map(self.configured, statement[1:]))
        assert isinstance(statement, For | Parallel)
        return statement._replace(body=self.configured(statement.body))

    @cached_property
    def _registers(self) -> Buffer:
        return Buffer("tiles", (TILE_REGISTERS,), "int32", "register")

    @cached_property
    def _parts(self) -> tuple[list[_FactorTile], list[_FactorTile]]:
        """The tiles of the factor that moves with the rows, and those of the other."""
        (*tall, row), depth, (*wide, column) = self.tile.rows, self.tile.depth, self.tile.columns
        numbers, width = itertools.count(), Level(column).copies
        left = [_FactorTile(next(numbers), at, row, depth) for at in _places(tall)]
        right = []
        for at, start in itertools.product(_places(wide), range(0, width, TILE_SIDE)):
            own = Var(column.name, min(width - start, TILE_SIDE))
            right.append(_FactorTile(next(numbers), at | {column: own.index + start}, depth, own))
        return left, right

    @cached_property
    def _pairs(self) -> list[tuple[int, _FactorTile, _FactorTile]]:
        """The register of each tile of sums, and the tiles of the factors that it takes."""
        pairs = enumerate(itertools.product(*self._parts), sum(map(len, self._parts)))
        return [(register, a, b) for register, (a, b) in pairs]

    @property
    def _inner(self) -> Sequence[Level]:
        """The loops that one step over the block of tiles runs."""
        return self.levels[-len(self.tile.rows) - 1 - len(self.tile.columns) :]

    def _band_start(self) -> int:
        start = len(self.levels) - len(self._inner)
        while start and self.levels[start - 1].reduces and not self.levels[start - 1].head:
            start -= 1
        return start

    def _is_short_finish(self, band: Sequence[Level]) -> bool:
        return True  # The write-back is a loop, however long its body.

    def _band(
        self,
        band: Sequence[Level],
        guards: Guards,
        term_guards: Guards,
        deliver: Callable[[Expr, Guards], Block],
    ) -> Block:
        *picking, row, depth, vector = self._inner
        rows = Level(row.var, "unroll" if self._scatters else "serial")
        held = [*(Level(level.var) for level in picking), rows, vector]
        width = -(-vector.copies // TILE_SIDE) * TILE_SIDE
        shape = (*(level.extent for level in held[:-1]), width)
        sums = Buffer("sums", shape, self.term.dtype, self._private).at([x.var.index for x in held])

        zero, save, restore = [], [], []
        for register, a, b in self._pairs:
            first = _corner(_at(sums, a.at | b.at), a.down, b.across)
            zero.append(self._do("tilezero", register))
            stored = op(f"{_PREFIX}tilestored64", self._register(register), as_index(width))
            save.append(Store(first, stored))
            restore.append(self._do("tileloadd64", register, first, as_index(width)))
        # A long sum is emptied now and then, as on vectors, but by way of the buffer.
        before, steps, after = self._in_runs(band[: -len(self._inner)], held, sums)
        steps = [x._replace(head=[*save, *x.head, *restore]) if x.head else x for x in steps]
        return [
            *zero,
            *before,
            *nest(steps, term_guards, lambda terms: self._step(guards, terms), [depth]),
            *save,
            *after,
            *nest(held, guards, lambda left: deliver(sums, left)),
        ]

    def _step(self, guards: Guards, terms: Guards) -> Block:
        """Each tile is loaded just before its first use. One that lies outside is passed over."""
        used = frozenset().union(
            *(hint.target.vars for hint in self.hints if isinstance(hint, Hint))
        )
        loops = [x if x.lane else Level(x.var, "unroll") for x in self._inner if x.var in used]
        block = [*nest(loops, (), lambda _: self.hints)]
        needed: dict[int, Expr] = {}
        for register, *parts in self._pairs:
            for side, part in enumerate(parts):
                if part.register not in needed:
                    own = (self.tile.rows, self.tile.columns)[side]
                    edges = tuple(g.substitute(part.at) for g in guards if g.vars & set(own))
                    needed[part.register] = _holds_in(edges, part, max)
                    block += _if(needed[part.register], self._load(side, part, edges, terms))
            factors = (self._register(part.register) for part in parts)
            both = op("and", *(needed[part.register] for part in parts))
            block += _if(both, [self._do(self.tile.instruction, register, *factors)])
        return block

    def _load(self, side: int, part: _FactorTile, edges: Guards, terms: Guards) -> Block:
        """Straight from its buffer where it lies there whole, and otherwise through a copy.

        Rows and columns beyond the `edges` may hold anything, since their sums are dropped. Terms
        beyond the end must be zeros in both factors, or a stray NaN would reach real sums.
        """
        value = decide(substitute(self._factors[side], part.at))
        down, across = Level(part.down), vector_level(part.across, self.lanes)
        copy = Buffer("copy", (down.extent, TILE_SIDE), "int32", self._private)
        slot = copy.at([part.down.index, part.across.index])
        inside = op("where", holds(undecided((*edges, *terms))), value, const(0, "int32"))
        copied = [
            *elementwise([down, across], (), (), slot, inside),
            self._do("tileloadd64", part.register, _corner(slot, *part[2:]), as_index(TILE_SIDE)),
        ]
        if not isinstance(value, Load) or not isinstance(offset := value.indices[0], Index):
            return copied
        stride = offset.stride(part.down)
        if stride is None or (across.copies > 1 and offset.stride(part.across) != 1):
            return copied
        whole = _holds_in((*terms, offset, value.source.size - 1 - offset), part, min)
        name = "tileloaddt164" if self._streams(side) else "tileloadd64"
        direct = self._do(name, part.register, _corner(value, *part[2:]), as_index(stride))
        return when(whole, lambda: [direct], copied)

    def _streams(self, side: int) -> bool:
        """Whether the factor would only push the other out of the first cache: it is read once,
        while the other serves the next block too. A window, with several loops, reads it again."""
        levels = [x for x in (*self.around, *self.levels[: -len(self._inner)]) if x.extent != 1]
        if len(levels) < 2 or levels[-2].reduces or not levels[-1].reduces:
            return False
        moving = [levels[-2].var in factor.vars for factor in self._factors]
        size = bounds(levels[-1].extent)[1] * sum(map(len, self._parts)) * 4 * TILE_SIDE**2
        return moving[side] and not moving[1 - side] and size > self.l1 / 2

    @property
    def _factors(self) -> tuple[Expr, ...]:
        return children(self.term)[:: -1 if self.tile.rows_from else 1]

    def _register(self, number: int) -> Load:
        return self._registers.at([as_index(number)])

    def _do(self, name: str, register: int, *args: Expr) -> Store:
        return Store(self._register(register), op(_PREFIX + name, *args or (TRUE,)))


def _places(loops: Sequence[Var]) -> Iterator[dict[Var, Index]]:
    for values in itertools.product(*(range(Level(var).copies) for var in loops)):
        yield dict(zip(loops, map(as_index, values), strict=True))


def _at(read: Load, values: dict[Var, Index]) -> Load:
    moved = decide(substitute(read, values))
    assert isinstance(moved, Load)
    return moved


def _corner(read: Load, *loops: Var) -> Load:
    return _at(read, dict.fromkeys(loops, as_index(0)))


def _holds_in(guards: Guards, part: _FactorTile, end: Callable[..., float]) -> Expr:
    """With `min`, that the guards hold all over a tile; with `max`, that they may somewhere."""
    found = []
    for guard in guards:
        outer, within = guard.partition({part.down, part.across})
        if (reach := end(bounds(within))) == -math.inf:
            return FALSE
        if reach < math.inf:
            found.append(outer + int(reach))
    return holds(undecided(found))


def _if(condition: Expr, block: Block) -> Block:
    return when(condition, lambda: block)
