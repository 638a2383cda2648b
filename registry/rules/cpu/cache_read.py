"""Give each consumer of a shared tensor its own copy of the block that it reads."""

from __future__ import annotations

from registry.analysis.view import view
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Stage


@Traits(kind="cpu")
def cache_read(stage: Stage, choose: Chooser) -> None:
    """The copy keeps the tensor's layout but has short rows, which share the cache better."""
    plan, threads = stage.steps.plan, [x for x in stage.loops if x.mark == "parallel"]
    if stage.definition.tensor.reducer is None or not threads:
        return
    copied = set()
    for slot, operand in enumerate(stage.operands):
        tensor = operand.tensor
        readers = plan.flow.readers(tensor)
        producer = plan.flow.producers.get(tensor)
        nearby = producer is not None and plan.loops[producer.key].attach
        if len(readers) < 2 or nearby or tensor in copied or slot in plan.loops[stage.handle].packs:
            continue
        seen = view(stage)
        reused = any(read.slot == slot and seen.is_reused(read) for read in seen.reads)
        if reused and tensor.shape and choose.whether(f"cache_read{slot}", False):
            copy = stage.cache_read(stage.operands[slot], threads[-1])
            copy.vectorize(copy.loops[-1])
            copied.add(tensor)
