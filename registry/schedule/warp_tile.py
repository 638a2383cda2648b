"""The part of a product that one warp computes with tensor cores, and the checks that it can."""

from __future__ import annotations

import math
from typing import NamedTuple

from registry.errors import ScheduleError
from registry.schedule.flow import Definition, Flow, is_regular
from registry.schedule.loops import THREAD_AXES
from registry.schedule.plan import Plan
from registry.target.instructions import DEPTH_BYTES, TensorCore
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_half
from registry.workload.scalar.expr import Const, Expr, Load, Op, op, walk
from registry.workload.scalar.extremes import byte_type
from registry.workload.scalar.index import as_index, product
from registry.workload.scalar.ranges import bounds

COLUMNS = 16  # A tile's columns are padded to a multiple of this.
MOST_GROUP_COLUMNS = 256
# Tensor cores round their sums toward zero. Past so many terms, that needs a second tile.
LONG_SUM = 1 << 14
_ADVICE = "Order its loops as: blocks, warps, slices of the reduction, depth, rows, columns."


class WarpFactor(NamedTuple):
    """One factor of the product. A block holds `size` of it for each value of the loops `warps`,
    which is the extent of `loop`, padded."""

    value: Expr
    loop: str
    size: int
    warps: tuple[str, ...]
    held: int  # The rows or columns of the whole block


class WarpTile(NamedTuple):
    """`depth` is the padded extent of `loop`. `outer` are the other loops of the reduction."""

    core: TensorCore
    rows: WarpFactor
    columns: WarpFactor
    loop: str
    depth: int
    outer: tuple[str, ...]
    is_long: bool

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.rows.value.dtype]

    @property
    def slice_bytes(self) -> int:
        """Of shared memory, for one slice of both factors."""
        sizes = (side.held * self.depth * self.item_bytes for side in (self.rows, self.columns))
        return sum(padded(size, 1024) for size in sizes)

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.rows.size * self.columns.size // self.core.threads * (1 + self.is_long)


def padded(size: int, multiple: int) -> int:
    return max(-(-size // multiple), 1) * multiple


def matrix_factors(flow: Flow, stage: Definition) -> tuple[Expr, Expr] | None:
    """The two factors in the type that tensor cores take, if the stage sums such products."""
    match flow.expand(stage.body):
        case Op("mul", (a, b)) as term if stage.tensor.reducer == "sum" and not stage.sweep:
            first, second = _narrow(flow, a), _narrow(flow, b)
            if first is None or second is None or _reads_indices(term):
                return None
            if first.dtype == second.dtype or term.dtype == "int32":
                return first, second
    return None


def warp_tile(plan: Plan, stage: Definition) -> WarpTile:
    """The tile of a tensorized stage. Raises ScheduleError unless its loops are in shape."""
    loops, extents = plan.loops[stage.key], plan.extents(stage.key)
    core, factors = loops.core, matrix_factors(plan.flow, stage)
    assert core is not None

    def refused(why: str) -> ScheduleError:
        return ScheduleError(f"cannot run stage {stage.name!r} on tensor cores: {why}")

    if factors is None:
        raise refused("it no longer sums products of narrow values.")
    if loops.attach or loops.packs or plan.placed_in.get(stage.key):
        raise refused(
            "it must be a launch of its own, with nothing placed in it.\n"
            "Both factors go through shared memory without cache_read or pack."
        )
    if THREAD_AXES[0] in loops.marks.values():
        raise refused("threadIdx.x counts a warp's threads.\nBind warps to threadIdx.y and .z.")
    inside = [x for x in loops.order[loops.tile_depth :] if not loops.is_bound(x)]
    spatial = [x for x in inside if not loops.reduces(x)]
    if len(spatial) != 2 or len(inside) < 3 or not set(spatial) <= set(inside[-3:]):
        raise refused(f"its tile needs one loop of rows and one of columns.\n{_ADVICE}")
    *outer, deep = (x for x in inside if loops.reduces(x))
    if not all(isinstance(extents[x], int) for x in (*spatial, deep)):
        raise refused("its three innermost loops must be static.\nSplit them.")

    def moves(loop: str, value: Expr) -> bool:
        axes = (stage.axes[n] for n in loops.sources(loop))
        return any(axis in value.vars and axis.extent != 1 for axis in axes)

    def side(value: Expr, loop: str, multiple: int) -> WarpFactor:
        warps = [x for x in loops.order if loops.marks.get(x) in THREAD_AXES and moves(x, value)]
        size = padded(as_index(extents[loop]).const, multiple)
        count = math.prod(as_index(extents[x]).const for x in warps)
        return WarpFactor(value, loop, size, tuple(warps), size * count)

    down, across = spatial
    pairs = (factors, factors[::-1])
    pair = next((p for p in pairs if not moves(across, p[0]) and not moves(down, p[1])), None)
    if pair is None:
        raise refused(
            "one factor must stand still along the rows, and the other along the columns."
        )
    rows, columns = side(pair[0], down, core.rows), side(pair[1], across, COLUMNS)
    # A term that is left out becomes a zero in each factor that knows of it, and 0 × NaN is not 0.
    for guard in (*stage.term_guards, *stage.zero_guards):
        sides = [any(moves(x, guard) for x in (s.loop, *s.warps)) for s in (rows, columns)]
        if all(sides) or (any(sides) and is_float(stage.body.dtype)):
            raise refused("which terms it sums changes from one result to the next.")
    terms = bounds(product(stage.tensor.extents[len(stage.tensor.axes) :]))[1]
    is_long = is_float(stage.body.dtype) and terms > LONG_SUM
    if core.reads_shared and (is_long or columns.size > MOST_GROUP_COLUMNS):
        raise refused(
            f"{core.name} takes up to {MOST_GROUP_COLUMNS} columns, and sums of up to "
            f"{LONG_SUM:,} floats.\nUse 'mma'."
        )
    depth = padded(as_index(extents[deep]).const, DEPTH_BYTES // ITEM_BYTES[pair[0].dtype])
    return WarpTile(core, rows, columns, deep, depth, tuple(outer), is_long)


def _narrow(flow: Flow, value: Expr) -> Expr | None:
    if isinstance(value, Op) and value.op == "cast":
        (source,) = value.args
        if value.dtype == "float32" and is_half(source.dtype):
            return source
        if value.dtype == "int32" and source.dtype in ("int8", "uint8"):
            return source
    if value.dtype == "int32":
        return op("cast", value, dtype=byte) if (byte := byte_type(value)) else None
    return value if value.dtype == "float32" and _is_tf32(flow, value) else None


def _is_tf32(flow: Flow, value: Expr) -> bool:
    """Whether the workload has rounded it to TF32, which a schedule never does."""
    match value:
        case Op("tf32") | Const(0):
            return True
        case Op("where", (_, then, otherwise)):
            return _is_tf32(flow, then) and _is_tf32(flow, otherwise)
        case Load(source) if producer := flow.producers.get(source):
            term = producer.value if producer.tensor.reducer or producer.sweep else producer.body
            return term is not value and _is_tf32(flow, producer.epilogue_for(term, {}))
    return False


def _reads_indices(term: Expr) -> bool:
    return any(isinstance(node, Load) and not is_regular(node) for node in walk(term))
