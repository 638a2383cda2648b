"""Offer attention in one pass over its keys."""

from __future__ import annotations

import math

from registry.analysis.footprint import extent
from registry.analysis.operations import results
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import flat_offset
from registry.rules.common.sweeps import sweeps_of
from registry.rules.common.traits import Traits
from registry.rules.cpu.threads import wants_threads
from registry.schedule import Stage
from registry.schedule.flow import Flow, Sweep, is_regular
from registry.schedule.rewrites import one_pass as rewrite
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float
from registry.workload.scalar.expr import Load

_SUM_ACROSS = 8  # The operations that a sum across a vector's lanes takes.
_LEAST_KEYS = 32  # Of a part, where there are many
# Rows so many bytes apart fall into a few of the cache's sets. So many queries pay for a copy.
_CROWDING_STEP, _AMPLE_QUERIES = 1024, 384


@Traits(kind="cpu", visits_sweeps=True)
def one_pass(stage: Stage, choose: Chooser) -> None:
    """It is the default: in its narrow form if too few queries or heads read each key."""
    if stage.definition.sweep is None and not _rewritten(stage, choose):
        return
    if wants_threads(stage, [stage.definition], choose):
        for loop in stage.loops:
            stage.parallel(loop)


def _rewritten(stage: Stage, choose: Chooser) -> bool:
    flow, definition = stage.steps.plan.flow, stage.definition
    if not (forms := sweeps_of(stage)):
        return False
    lanes = flow.lanes(definition, stage.target)
    by_heads = 1 in forms and extent(forms[0].row) < min(extent(forms[1].row), lanes)
    rows = extent(forms[by_heads].row)
    if not choose.whether("one_pass", True):
        return False
    depth = extent(forms[0].inner) + extent(forms[0].column)
    # Across the lanes, each score costs a horizontal sum.
    pays = rows * (depth / lanes + _SUM_ACROSS) < depth * -(-rows // lanes)
    is_few = rows <= 2 * rewrite.MOST_NARROW and is_float(forms[0].product.dtype)
    if is_few and choose.whether("narrow", pays and rows <= rewrite.MOST_NARROW):
        queries = next((n for n in rewrite.QUERIES if n >= rows), rewrite.MOST_NARROW)
        tasks = results(definition) // (extent(forms[0].column) * min(queries, rows))
        threads = stage.target.threads
        counts = [n for n in rewrite.PARTS[1:] if n <= max(extent(forms[0].key) // _LEAST_KEYS, 16)]
        even = (n for n in counts if -tasks * n % threads <= tasks * n // 8)
        parts = choose.one_of("parts", (next(even, counts[-1]), *counts))
        keys = choose.one_of("keys", reversed(rewrite.KEYS))
        stage.rewrite("one_pass", queries=queries, keys=keys, heads=int(by_heads), parts=parts)
        return True

    # Wider tiles read less for each product, but the last block of queries is computed whole.
    def cost(vectors: int) -> float:
        width = vectors * lanes
        return -(-rows // width) * width * (1 + 0.2 / vectors**2)

    offered = [
        v for v in range(1, 4 + (stage.target.registers > 16)) if v * lanes in rewrite.QUERIES
    ]
    queries = choose.one_of("queries", [v * lanes for v in sorted(offered, key=cost)])
    fitting = (
        stage.target.caches.l1
        / 2
        / (stage.target.vector_bytes / lanes)
        / math.hypot(queries, depth / 2)
    )
    keys = choose.size("keys", rewrite.KEYS, fitting)
    step = _key_step(flow, forms[0])
    is_spread = step > extent(forms[0].column) * ITEM_BYTES[forms[0].value.dtype]
    crowds = rows >= _AMPLE_QUERIES and step % _CROWDING_STEP == 0
    form = {"dense": 1} if is_spread and rows > queries and choose.whether("dense", crowds) else {}
    stage.rewrite("one_pass", queries=queries, keys=keys, heads=int(by_heads), **form)
    return True


def _key_step(flow: Flow, sweep: Sweep) -> int:
    """The bytes from one key's values to the next one's, or 0 if they are computed."""
    read = sweep.value
    while isinstance(read, Load) and (offset := flat_offset(read)) is not None:
        source = flow.producers.get(read.source)
        if source is None or source.tensor.reducer or not is_regular(source.body):
            return (offset.stride(sweep.key) or 0) * ITEM_BYTES[read.dtype]
        read = source.read_at(read)
    return 0
