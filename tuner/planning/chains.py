"""Decides which chains of a model's layers are fused, by timing each kind inside the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.build.compiled import CompiledModel
from tuner.graph.model import Model
from tuner.graph.passes.chains import Chain, chain_key, chains_of, fused
from tuner.graph.sizes import dims_in, fixed
from tuner.graph.split import SplitModel
from tuner.planning.model_search import ModelSearch
from tuner.planning.samples import Sample
from tuner.planning.times import Shares, scaled, timed, total

_LEAST_GAIN, _LEAST_WHOLE_GAIN = 1.1, 1.02


def choose_chains(
    search: ModelSearch,
    model: Model,
    sizes: Mapping[str, int],
    sample_for: Callable[[CompiledModel], Sample],
) -> float:
    """Adds them to the plan that is served, which gives this `model`. Returns the speed-up."""
    answer = search.served()
    is_open = answer.kind in ("exact", "default") and "chains" not in answer.plan.choices
    if not is_open or search.target.is_gpu or isinstance(model, SplitModel):
        return 1.0
    room = search.target.caches.l2 * search.target.threads
    kinds = {
        chain_key(x): x for x in chains_of(model) if _bytes_between(x, model, sizes) > 2 * room
    }
    if not kinds or search.seconds_left < 3 * search.compile_seconds:
        return 1.0
    sample, savings = sample_for(own := search.compile(model)), dict[str, float]()
    for keys in _apart(kinds):
        if search.seconds_left < 2 * search.compile_seconds:
            break
        search.say(f"timing {len(keys)} kinds of fused layers")
        trial = fused(model, keys)
        before, after = timed([own, search.compile(trial)], [sample])
        for key in keys:
            names = [layer.name for layer in kinds[key]]
            was, now = _seconds(before, names), _seconds(after, ["+".join(names)])
            savings[key] = was - now if 0 < now * _LEAST_GAIN < was else 0
    if not savings:
        return 1.0
    best = sorted((key for key in savings if savings[key]), key=savings.__getitem__, reverse=True)
    if keys := next(_apart({key: kinds[key] for key in best}), []):
        before, after = timed([own, search.compile(fused(model, keys))], [sample])
    if not keys or total(before) < _LEAST_WHOLE_GAIN * total(after):
        keys, after = [], before
    plan, record = answer.plan, answer.record
    if record and not plan.is_lossy:
        plan = search.db.plans.plan(record)
    # A stored plan keeps the scale of its times, by which it is ranked.
    scale = total(plan.layers) / total(before) if plan.layers else 1
    precisions = {x.name: x.precision for x in plan.layers}
    layers = (
        x._replace(precision=precisions.get(x.name.partition("+")[0], x.precision)) for x in after
    )
    plan = replace(
        plan,
        choices={**plan.choices, "chains": " ".join(keys)},
        sizes=plan.sizes or sizes,
        before=plan.before or total(before),
        layers=scaled(tuple(layers), scale),
    )
    search.commit(plan, [record] if record and not keys else [])
    return total(before) / total(after)


def _bytes_between(chain: Chain, model: Model, sizes: Mapping[str, int]) -> int:
    known = {**model.wiring.sizes, **sizes}
    results = [x.result for x in chain[:-1] if dims_in(x.result.shape) <= known.keys()]
    return min((math.prod(fixed(x.shape, known)) * ITEM_BYTES[x.dtype] for x in results), default=0)


def _apart(kinds: Mapping[str, Chain]) -> Iterator[list[str]]:
    """All the keys, in groups in which no two chains have a workload in common."""
    left = dict(kinds)
    while left:
        taken, group = set[object](), []
        for key, chain in list(left.items()):
            if taken.isdisjoint(own := {layer.workload for layer in chain}):
                taken |= own
                group.append(key)
                del left[key]
        yield group


def _seconds(shares: Shares, names: Sequence[str]) -> float:
    return total(tuple(x for x in shares if x.name in names))
