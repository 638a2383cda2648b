"""Tile a product of narrow values over blocks and warps, for the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from registry.analysis.footprint import extent
from registry.analysis.operations import terms
from registry.errors import ScheduleError
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import feeds_tensor_cores, flat_offset, fused, is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.gpu import shape
from registry.schedule import Stage
from registry.schedule.flow import Definition
from registry.schedule.warp_tile import LONG_SUM, matrix_factors, padded, warp_tile
from registry.target.gpu import VECTOR_BYTES
from registry.target.instructions import DEPTH_BYTES, MMA, TensorCore, tensor_cores as cores_of
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES, is_half
from registry.workload.scalar.expr import Const, Expr, Load, Op
from registry.workload.scalar.index import Var

# Largest first: a warp's rows and columns, then the warps down and across.
_SHAPES = {
    "mma": ((64, 64, 2, 2), (64, 32, 2, 2), (32, 32, 2, 2), (16, 32, 2, 2), (16, 16, 2, 2)),
    "wgmma": ((64, 256, 2, 1), (64, 128, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1), (64, 32, 1, 1)),
}
_MOST_ACCUMULATORS = 128
_SPARE_REGISTERS = 64


def suits_tensor_cores(stage: Stage) -> bool:
    """Whether it is a product of narrow values, with more than a few results along both sides."""
    definition = stage.definition
    factors = matrix_factors(stage.steps.plan.flow, definition)
    if factors is None or not cores_of(stage.target):
        return False
    _, *sides = shape.sides_of(definition, *factors)
    sizes = [math.prod(extent(definition.axes[n]) for n in side) for side in sides]
    return min(sizes) > 1 and max(sizes) > shape.FEW_VECTORS and terms(definition) >= 8


@Traits(kind="cuda")
def tensor_cores(stage: Stage, choose: Chooser) -> None:
    """for i, j, k  ->  for blockIdx.x, threadIdx.y, threadIdx.z, ko: a warp's ki, ii, ji

    A convolution's pixels are one side of the product, and its taps and channels the reduction.
    """
    definition, core = stage.definition, stage.steps.plan.loops[stage.handle].core
    factors = matrix_factors(stage.steps.plan.flow, definition)
    if factors is None or not is_unclaimed(stage):
        return
    sides, loops = shape.sides_of(definition, *factors), stage.loops
    item = ITEM_BYTES[factors[0].dtype]
    reduced = _ordered(definition.tensor.reduce_axes, item)
    reduce_loops = [loops[definition.axes.index(axis)] for axis in reduced]
    if core is None:
        if not suits_tensor_cores(stage):
            return
        cores = {each.name: each for each in cores_of(stage.target)}
        name = choose.one_of("instruction", (*cores, "none"))
        if name == "none":
            return
        core = cores[name]
        stage.tensorize(reduce_loops[-1], name)

    batch, down, across = ([loops[n] for n in side] for side in sides)
    if not down:
        raise ScheduleError("a product of one row has no tile for tensor cores")
    stage.reorder(*batch, *down, *across, *reduce_loops)
    i, j, k = (fused(stage, group) for group in (down, across, reduce_loops))
    count = math.prod(map(extent, batch))
    rows, columns, high, wide = _tile(stage, core, (count, extent(i), extent(j)), choose)
    top, y, row = stage.split(i, high, rows)
    left, z, column = stage.split(j, wide, columns)
    slice_bytes = [n for n in (32, 64, 128, 256) if n < 2 * padded(extent(k) * item, DEPTH_BYTES)]
    depth = choose.size(f"{core.name}_depth", slice_bytes, 128) // item
    ko, ki = stage.split(k, depth)
    stage.reorder(*batch, top, left, y, z, ko, ki, row, column)
    stage.bind(fused(stage, [*batch, top, left]), "blockIdx.x")
    stage.bind(y, "threadIdx.y")
    stage.bind(z, "threadIdx.z")

    each = warp_tile(stage.steps.plan, stage.definition).slice_bytes
    most = min(stage.target.limits.shared_bytes // each - 1 - core.reads_shared, extent(ko) - 1)
    if options := [n for n in (1, 2, 3, 4, 6) if n <= most]:
        ahead = choose.size(f"{core.name}_ahead", options, 2 if each > 16 << 10 else 4)
        stage.prefetch(stage.operands[0], ko, ahead)
    shape.require_fit(stage)


@Traits(kind="cuda")
def read_in_place(stage: Stage, choose: Chooser) -> None:
    """A factor of tensor cores is copied into aligned rows only if it does not lie that way."""
    definition, flow = stage.definition, stage.steps.plan.flow
    if definition.tensor.reducer or definition.epilogue or flow.is_output(definition):
        return
    if not feeds_tensor_cores(stage) or not is_unclaimed(stage):
        return
    undo = stage.steps.mark()
    reader, *others = flow.consumers(definition)
    before = matrix_factors(flow, reader) or ()
    ready = sum(_is_in_rows(reader, factor) for factor in before)
    stage.inline()
    after = matrix_factors(stage.steps.plan.flow, reader) or ()
    free = not others and sum(_is_in_rows(reader, factor) for factor in after) >= ready
    if not (free or (not definition.writes.constant and choose.whether("gather", False))):
        stage.steps.undo(undo)


def _ordered(axes: Sequence[Var], item_bytes: int) -> list[Var]:
    """The longest comes last, if its rows are whole vectors: a convolution's channels."""
    whole = [axis for axis in axes if extent(axis) * item_bytes % VECTOR_BYTES == 0]
    longest = max(reversed(whole), key=extent, default=None)
    return sorted(axes, key=lambda axis: axis is longest)


def _tile(stage: Stage, core: TensorCore, sizes: Sequence[int], choose: Chooser) -> list[int]:
    """By default, the largest shape whose blocks fill the device."""
    (count, m, n), device = sizes, stage.target.limits
    most = _MOST_ACCUMULATORS * core.threads // (1 + (terms(stage.definition) > LONG_SUM))
    for wanted in _SHAPES[core.name]:
        high, wide = wanted[0] * wanted[2], wanted[1] * wanted[3]
        blocks = count * -(-m // high) * -(-n // wide)
        if blocks >= shape.LEAST_FILL * device.multiprocessors and high < 2 * m and wide < 2 * n:
            break

    def size(name: str, unit: int, total: int, most: int, preferred: int) -> int:
        options = [
            unit << s for s in range(5) if not s or (unit << s < 2 * total and unit << s <= most)
        ]
        return choose.size(f"{core.name}_{name}", options, preferred)

    rows = size("rows", core.rows, m, 128, wanted[0])
    columns = size("columns", 16, n, min(most // rows, 128 if core is MMA else 256), wanted[1])
    registers = rows * columns // core.threads + _SPARE_REGISTERS
    warps = min(device.registers // registers, device.threads // 2) // core.threads
    high = size("down", 1, -(-m // rows), min(warps, 4), wanted[2])
    return [
        rows,
        columns,
        high,
        size("across", 1, -(-n // columns), min(warps // high, 4), wanted[3]),
    ]


def _is_in_rows(stage: Definition, factor: Expr) -> bool:
    """Whether it is a plain read, perhaps padded, of aligned vectors that `ldmatrix` can take."""
    value, tested = decide(factor), frozenset[Var]()
    match value:
        case Op("where", (test, Load() as read, Const(0))):
            value, tested = read, test.vars
    if not isinstance(value, Load) or (offset := flat_offset(value)) is None:
        return False
    item = ITEM_BYTES[value.dtype]
    rest, run, kinds = dict(offset.terms), 1, set[str]()
    while axis := next((v for v in offset.vars - tested if rest.get(v) == run), None):
        if kinds - {axis.kind}:
            break
        del rest[axis]
        kinds.add(axis.kind)
        run *= extent(axis)
    last = _ordered(stage.tensor.reduce_axes, item)[-1]
    along = offset.stride(last) == 1 if "reduce" in kinds else bool(kinds) and is_half(value.dtype)
    return along and all(n * item % VECTOR_BYTES == 0 for n in (*rest.values(), offset.const))
