"""A product on tensor cores: slices of both factors stream through swizzled shared memory, and each
warp keeps its tile of the result in fragments.

With `g = lane // 4` and `q = lane % 4`, a thread holds columns `2q` and `2q + 1` of rows `g` and
`g + 8` of each 16 × 8 results. `ldmatrix` deals out the factors to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from registry.schedule.launch import size_of
from registry.schedule.plan import Nest
from registry.schedule.warp_tile import COLUMNS, LONG_SUM, WarpFactor, WarpTile
from registry.target.gpu import WARP
from registry.target.instructions import DEPTH_BYTES
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import SHORT_NAMES, is_half
from registry.workload.scalar.expr import Expr, Load, const, load, substitute
from registry.workload.scalar.index import Index, Var, as_index
from tuner.lower.accumulate import find_runs
from tuner.lower.gpu.fetch import Fetch, Lookahead, Phases, fetch, memory_order, merge_phases
from tuner.lower.gpu.instructions import call, sync
from tuner.lower.gpu.nests import Loop, guarded, uniform, unrolled
from tuner.lower.gpu.places import IN_BLOCK, RingBuffer
from tuner.lower.gpu.reduction import in_runs
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Statement

_LONGEST_ROW = 128  # Bytes that are swizzled together.
_RUN = 2048  # Terms of a long sum.


@dataclass(frozen=True)
class _Panel:
    """One factor's slice in shared memory. Its rows lie along the depth, unless `transposed`."""

    ring: RingBuffer
    transposed: bool
    first: Index  # This warp's row or column.
    steps: Phases

    def at(self, side: Index, depth: Index) -> Load:
        return _element(self.ring, self.transposed, self.first + side, depth)


@dataclass(frozen=True)
class TensorProduct:
    """`target = finish(the sum)`. `warps` gives the thread's value for each loop that is bound to
    one, and `flat` puts an expression of the workload in terms of the nest's loops."""

    tile: WarpTile
    nest: Nest
    outer: Sequence[Loop]
    ahead: Lookahead | None
    threads: Threads
    warps: Mapping[Var, Index]
    flat: Callable[[Expr], Expr]
    target: Load
    finish: Callable[[Expr], Expr]

    def build(self) -> Block:
        tile, background = self.tile, self.tile.core.reads_shared
        a, b = self._panel(tile.rows, tile.columns), self._panel(tile.columns, tile.rows)
        shape = (tile.rows.size // tile.core.rows, tile.columns.size // 8, 2, 2)
        dtype = "int32" if tile.item_bytes == 1 else "float32"
        registers = Buffer("acc", shape, dtype, "register")
        each = Var("e", math.prod(shape))
        every, acc = [Loop(each, "unroll")], load(registers, (each.index,))

        publish = [sync("publish")] if background else ()
        steps = merge_phases([a.steps, b.steps], self.ahead, publish)
        multiply = self._from_shared if background else self._from_registers
        body = [*steps.head, *multiply(a, b, registers, steps.after)]
        cut = find_runs("sum", dtype, self.outer, LONG_SUM // tile.depth, _RUN // tile.depth)
        before, loops, after = in_runs(self.outer, cut if tile.is_long else None, every, acc, dtype)
        sliced = [*steps.before, *uniform(loops[-1:], body)]
        if background:
            sliced += [sync("wgmma_wait_0"), *uniform(every, [call("hold", acc)])]
        return [
            *guarded(every, (), acc, const(0, dtype)),
            *before,
            *uniform(loops[:-1], sliced),
            *after,
            *self._written(registers),
        ]

    def _panel(self, side: WarpFactor, other: WarpFactor) -> _Panel:
        tile, loops = self.tile, self.nest.loops
        across, deep = Var("side", side.held), Var("depth", tile.depth)
        values = {loops[side.loop]: across.index % side.size, loops[tile.loop]: deep.index}
        first, stride = as_index(0), side.size
        for var in (loops[warp] for warp in reversed(side.warps)):
            values[var] = across.index // stride % size_of(var.extent)
            first += self.warps[var] * stride
            stride *= size_of(var.extent)
        foreign = {loops[other.loop], *self.warps} - values.keys()
        guards = [g for g in (*self.nest.guards, *self.nest.term_guards) if not g.vars & foreign]
        edges = [size_of(loops[x].extent) - 1 - values[loops[x]] for x in (side.loop, tile.loop)]
        value = decide(substitute(self.flat(side.value), values))

        # Only 16-bit values can be transposed on their way out of shared memory.
        transposed = is_half(value.dtype) and memory_order([across, deep], value)[-1] is across
        rows, length = (tile.depth, side.held) if transposed else (side.held, tile.depth)
        # Where tensor cores read shared memory, each warp's share must start a swizzled row.
        whole = side.size if transposed and tile.core.reads_shared else length
        width = math.gcd(whole, _LONGEST_ROW // tile.item_bytes)
        # The previous slice's product may still be reading its slot, so that needs one more.
        slots = self.ahead.distance + 1 + tile.core.reads_shared if self.ahead else 1
        shape, turn = (slots, length // width, rows, width), self.ahead and self.ahead.turn
        ring = RingBuffer("slice", shape, value.dtype, IN_BLOCK, turn=turn, swizzled=True)
        target = _element(ring, transposed, across.index, deep.index)
        inside = (*(guard.substitute(values) for guard in guards), *edges)
        copy = Fetch([across, deep], target, value, inside, zeros=True)
        return _Panel(ring, transposed, first, fetch(copy, self.threads, self.ahead, True))

    def _from_registers(self, a: _Panel, b: _Panel, acc: Buffer, refill: Block) -> Block:
        """The next copies start once the tensor cores have work."""
        high, wide = Var("down", acc.shape[0]), Var("across", acc.shape[1])
        pairs = Var("pair", self.tile.columns.size // COLUMNS)
        left, right = (
            Buffer("fragment", (x.extent or 0, 4), "int32", "register") for x in (high, pairs)
        )
        lane, half = self._lane, DEPTH_BYTES // 2 // self.tile.item_bytes
        matrix, row = lane // 8, lane % 8

        def loaded(panel: _Panel, into: Buffer, each: Var, side: Index, depth: Index) -> Block:
            """Four 8 × 8 matrices, of which each thread names one row."""
            side, depth = (side, depth + row) if panel.transposed else (side + row, depth)
            name = "ldmatrix_trans" if panel.transposed else "ldmatrix"
            source = panel.at(each.index * 16 + side, depth)
            return unrolled([each], [call(name, into.at([each.index, as_index(0)]), source)])

        zero, body = as_index(0), list[Statement]()
        fragments = left.at([high.index, zero]), load(right, (wide.index * 2,))
        product = call(
            f"mma_{self._types}", acc.at([high.index, wide.index, zero, zero]), *fragments
        )
        for start in range(0, self.tile.depth, 2 * half):
            body += loaded(a, left, high, matrix % 2 * 8, matrix // 2 * half + start)
            body += loaded(b, right, pairs, matrix // 2 * 8, matrix % 2 * half + start)
            body += [*unrolled([high, wide], [product]), *(() if start else refill)]
        return body

    def _from_shared(self, a: _Panel, b: _Panel, acc: Buffer, refill: Block) -> Block:
        """One slice's products run on while the next one's are issued."""
        tile, zero, step = self.tile, as_index(0), DEPTH_BYTES // self.tile.item_bytes
        high, deep = Var("down", acc.shape[0]), Var("step", tile.depth // step)
        name = f"wgmma_{self._types}_{tile.columns.size}_{a.transposed:d}_{b.transposed:d}"
        operands: list[Expr] = []
        for panel, side in ((a, high.index * tile.core.rows), (b, zero)):
            row_bytes, panel_bytes = (panel.ring.strides[n] * tile.item_bytes for n in (3, 2))
            start = panel.at(side, deep.index * step)
            operands += [start, as_index(row_bytes), as_index(panel_bytes)]
        product = call(name, acc.at([high.index, zero, zero, zero]), *operands)
        issued = [sync("wgmma_fence"), *unrolled([deep, high], [product]), sync("wgmma_commit")]
        return [*issued, *refill, sync(f"wgmma_wait_{bool(self.ahead):d}")]

    def _written(self, acc: Buffer) -> Block:
        tile, lane = self.tile, self._lane
        names = ("down", "across", "half", "lane")
        high, wide, half, pair = (Var(*both) for both in zip(names, acc.shape, strict=True))
        warp = self.threads.axes["threadIdx.x"].index // WARP
        row = high.index * tile.core.rows + warp * 16 + half.index * 8 + lane // 4
        column = wide.index * 8 + lane % 4 * 2 + pair.index
        own = {self.nest.loops[tile.rows.loop]: row, self.nest.loops[tile.columns.loop]: column}
        values = {**self.warps, **own}
        guards = [guard.substitute(values) for guard in self.nest.guards]
        guards += [size_of(var.extent) - 1 - index for var, index in own.items()]
        result = self.finish(acc.at([var.index for var in (high, wide, half, pair)]))
        target, result = (decide(substitute(x, values)) for x in (self.target, result))
        assert isinstance(target, Load)
        loops = [*(Loop(var, "unroll") for var in (high, half, wide)), Loop(pair, "vectorize")]
        return guarded(loops, guards, target, result)

    @property
    def _lane(self) -> Index:
        return self.threads.axes["threadIdx.x"].index % WARP

    @property
    def _types(self) -> str:
        names = (SHORT_NAMES[side.value.dtype] for side in (self.tile.rows, self.tile.columns))
        return "_".join({"f32": "tf32", "i8": "s8"}.get(name, name) for name in names)


def _element(ring: RingBuffer, transposed: bool, side: Index, depth: Index) -> Load:
    row, column = (depth, side) if transposed else (side, depth)
    width = size_of(ring.shape[-1])
    return ring.in_slot([column // width, row, column % width])
