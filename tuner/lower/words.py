"""Reads a narrow argument as 32-bit words where it lies, if packing would only copy it."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from registry.schedule.flow import Definition
from registry.schedule.plan import Plan
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Load, Op, load
from registry.workload.scalar.index import Extent, Index
from tuner.lower.ir import Buffer


def word_view(plan: Plan, stage: Definition, buffers: Mapping[Tensor, Buffer]) -> Buffer | None:
    """The buffer that already holds what `stage` would write, if there is one."""
    if not (isinstance(stage.body, Op) and stage.body.op == "word") or stage.epilogue is not None:
        return None
    word = decide(plan.flow.expand(stage.body))
    assert isinstance(word, Op)
    fields, terms = [x for x in word.args if isinstance(x, Load)], len(word.args)
    source = buffers.get(fields[0].source) if len(fields) == terms else None
    if source is None or source.scope != "argument" or fields[0].source.constant:
        return None
    if ITEM_BYTES[source.dtype] * terms != 4 or plan.placed_in.get(stage.key):
        return None
    words = _as_words(source, stage.writes.shape)
    start = words.offset(stage.store)
    assert isinstance(start, Index)
    expected = [load(source, (start * terms + n,)) for n in range(terms)]
    found = [source.at(x.indices) for x in fields if x.source is fields[0].source]
    return words if found == expected else None


@functools.lru_cache(maxsize=256)
def _as_words(source: Buffer, shape: tuple[Extent, ...]) -> Buffer:
    return Buffer(source.name, shape, "int32", "argument", of=source)
