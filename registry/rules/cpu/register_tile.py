"""Choose the innermost tile: which loop fills the vectors, and which are unrolled around it."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import operations, operations_in, selectors
from registry.analysis.tiles import Tile, TileProblem, may_unroll, ranked_tiles, sliding_tap
from registry.analysis.view import View, body, lanes, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.rules.cpu.threads import may_fork
from registry.schedule import Loop, Stage
from registry.target.instructions import SWAPPED
from registry.workload.scalar.expr import Expr

_OPERATIONS_A_STATEMENT = 24  # A longer term counts as several.


@Traits(kind="cpu", layout_decisions=("vector", "vectors", "unrolled_taps", "longest_last"))
def register_tile(stage: Stage, choose: Chooser) -> None:
    """for i, j, k  ->  for io, jo, k, unroll ii, vectorize ji

    The tile fits the registers, and need not divide the extents.
    """
    seen = view(stage)
    if not seen.loops or seen.marked("unroll", "vectorize"):
        return
    fixed = _selecting_loops(stage, seen)
    value = body(stage)
    problem = TileProblem(
        seen.extents,
        tuple(
            loop.kind == "reduce" and size > 1
            for loop, size in zip(seen.loops, seen.extents, strict=True)
        ),
        fixed,
        seen.reads,
        seen.write_back,
        max(operations(value), 1),
        lanes(stage),
        stage.target.tile_registers - _widens_pairs(value),
        stage.target.threads if may_fork(stage) else 1,
    )
    tile = _choose_tile(problem, choose)

    loops = dict(enumerate(seen.loops))
    unrolled = [loops.pop(n) for n in fixed]
    vector: list[Loop] = []
    if tile is not None:
        for position, size in ((tile.row, tile.rows), (tile.layer, tile.layers)):
            if position >= 0:
                loops[position], inner = stage.split(loops[position], size)
                unrolled.append(inner)
        loops[tile.vector], *vector = stage.split(loops[tile.vector], tile.vectors * problem.lanes)
    spatial = [loop for loop in loops.values() if loop.kind != "reduce"]
    reduced = [loop for loop in loops.values() if loop.kind == "reduce"]
    held = tile.vectors * tile.rows * tile.layers if tile else 1
    weight = -(-problem.operations // _OPERATIONS_A_STATEMENT)
    # The loop over vectors grows with the size, so a schedule that unrolled it could not be shared.
    growing = loops[tile.vector] if tile else None
    if tile and (tap := sliding_tap(problem, tile)) is not None:
        reduced, taps = [loop for loop in reduced if loop != loops[tap]], [loops[tap]]
    else:
        reduced, taps = _reduction_order(reduced, growing, held * weight, choose)

    stage.reorder(*spatial, *reduced, *taps, *unrolled, *vector)
    for loop in (*taps, *unrolled):
        stage.unroll(loop)
    for loop in vector:
        stage.vectorize(loop)


def _widens_pairs(value: Expr) -> bool:
    """That takes a register full of ones."""
    return any(node.op.removesuffix(SWAPPED) == "pmaddubsw" for node in operations_in(value))


def _selecting_loops(stage: Stage, seen: View) -> tuple[int, ...]:
    """The positions of up to two spatial loops that are worth unrolling whole."""
    nest = stage.steps.plan.nest(stage.handle)
    picking = {var for var in selectors(body(stage), nest.axes) if var.kind != "reduce"}
    return tuple(n for n, loop in enumerate(seen.loops) if nest.loops[loop.handle] in picking)[:2]


def _choose_tile(problem: TileProblem, choose: Chooser) -> Tile | None:
    """One field at a time, each ordered by the best tile that it still allows."""
    tiles = ranked_tiles(problem)
    if not tiles:
        return None
    for field, name in enumerate(Tile._fields):
        # A loop's position is a label, not a size to be rounded to the nearest.
        if field % 2 == 0:
            chosen = int(choose.one_of(name, (str(tile[field]) for tile in tiles)))
        else:
            chosen = choose.one_of(name, (tile[field] for tile in tiles))
        tiles = [tile for tile in tiles if tile[field] == chosen]
    return tiles[0]


def _reduction_order(
    loops: list[Loop], growing: Loop | None, held: int, choose: Chooser
) -> tuple[list[Loop], list[Loop]]:
    """The reduction loops that stay loops, and the short ones to unroll inside them."""
    unit = [loop for loop in loops if extent(loop) == 1]
    wide = [loop for loop in loops if extent(loop) > 1]
    depths = [
        n
        for n in range(len(wide) + 1)
        if may_unroll(held, map(extent, wide[len(wide) - n :]))
        and growing not in wide[len(wide) - n :]
    ]
    depth = choose.one_of("unrolled_taps", map(str, reversed(depths or [0])))
    cut = len(wide) - int(depth)
    rolled, taps = wide[:cut], wide[cut:]
    longest = max(rolled, key=extent, default=None)
    if longest and longest != rolled[-1] and choose.whether("longest_last", False):
        rolled = [*(loop for loop in rolled if loop != longest), longest]
    return [*unit, *rolled], taps
