"""Share a long reduction among blocks, when its results alone would leave the device idle."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import results, terms
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import has_reuse, of_kind, streams_rows, terms_are_adjacent
from registry.schedule import Stage

_LEAST_TERMS = 1024
_LEAST_SHARE = 64
_LEAST_WORK = 1 << 20  # With less, the second launch costs more than the split saves.


@Traits(kind="cuda", needs_fixed_sizes=True)
def split_reduction(stage: Stage, choose: Chooser) -> None:
    """for k: S += x  ->  for part, k: P[part] += x; then, in another launch, S += P[part]"""
    definition, device = stage.definition, stage.target.limits
    count, length = results(definition), terms(definition)
    full = device.multiprocessors * device.threads
    if length < _LEAST_TERMS or count >= full or not is_unclaimed(stage):
        return
    if stage.steps.plan.loops[stage.handle].core:
        return
    loops = of_kind(stage, "reduce")
    loop = next((x for x in loops if extent(x) >= _LEAST_SHARE), max(loops, key=extent))
    options = [1 << n for n in range(1, 11) if 1 << n <= min(extent(loop), length // _LEAST_SHARE)]
    # A result takes about one thread, unless a block can read its terms as a row.
    in_rows = streams_rows(stage) if has_reuse(definition) else terms_are_adjacent(stage)
    busy = count * min(length // 16, device.threads // 2) if in_rows else count
    wanted = count * length >= _LEAST_WORK and 4 * busy < full
    if options and choose.whether("split_reduction", wanted):
        parts = choose.size("parts", options, min(full / busy, length / 256))
        stage.rfactor(stage.split(loop, -(-extent(loop) // parts))[0])
