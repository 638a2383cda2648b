"""The least time that a schedule could take on a machine whose peaks were measured."""

from __future__ import annotations

import json
import math
from typing import NamedTuple

from registry.analysis.operations import iterations
from registry.schedule import Schedule
from registry.schedule.flow import Definition, Flow, is_regular
from registry.schedule.launch import size_of
from registry.target import Target
from registry.target.cpu import VECTOR_PORTS
from registry.target.instructions import DOTS, TILE_SIDE, tile_product
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Load, Op, walk


class Roofline(NamedTuple):
    """`flops` are those of float32 in a second. `bandwidths` has bytes a second, each with the size
    that was read over and over, the smallest first."""

    flops: float
    bandwidths: tuple[tuple[int, float], ...]

    def to_json(self) -> str:
        return json.dumps(self)

    @staticmethod
    def from_json(text: str | None) -> Roofline | None:
        """None if it is missing or damaged."""
        try:
            flops, rates = json.loads(text or "")
            found = Roofline(float(flops), tuple((int(n), float(rate)) for n, rate in rates))
        except (ValueError, TypeError, OverflowError, RecursionError):
            return None
        figures = (found.flops, *(rate for _, rate in found.bandwidths))
        return found if found.bandwidths and all(1 < x < math.inf for x in figures) else None

    def seconds(self, schedule: Schedule, footprint: int = 0) -> float:
        """Its arithmetic at the peak, or its inputs and outputs at the bandwidth, whichever takes
        longer. Its weights come from wherever `footprint` bytes fit."""
        flow, workload = schedule.plan.flow, schedule.workload
        running = (stage for stage in flow.live if not stage.writes.constant)
        slots = sum(_slots(flow, x, schedule.target) * size_of(flow.runs(x)) for x in running)
        tables = {
            read.source
            for stage in workload.stages
            for read in walk(*filter(None, [stage.body]))
            if isinstance(read, Load) and not is_regular(read)
        }
        sizes = {
            x: x.static_bytes for x in (*workload.inputs, *workload.outputs) if x not in tables
        }
        own = sum(sizes.values())
        moving = sum(
            size / self._bandwidth(max(own, footprint * x.constant)) for x, size in sizes.items()
        )
        return max(2 * slots / self.flops, moving)

    def _bandwidth(self, size: int) -> float:
        """Twice the size that was measured still fits the same cache."""
        fitting = (rate for measured, rate in self.bandwidths if size <= 2 * measured)
        return next(fitting, self.bandwidths[-1][1])


def _slots(flow: Flow, stage: Definition, target: Target) -> float:
    """Lanes of float32 that its reduction takes. A narrow product takes part of one, and a dot
    product that was made of several has its own iterations."""
    if stage.tensor.reducer is None and not stage.sweep:
        return 0.0
    if isinstance(stage.body, Op) and tile_product(stage.body.op, target):
        return iterations(stage) * VECTOR_PORTS / TILE_SIDE
    nodes = list(walk(flow.expand(stage.body)))
    if any(isinstance(node, Op) and node.op in DOTS for node in nodes):
        return float(iterations(stage))
    widths = [ITEM_BYTES[node.dtype] for node in nodes if isinstance(node, Load)]
    return iterations(stage) * min(max(widths, default=4) / 4, 1)
