"""Offer attention in one pass: a block of threads for each block of queries, in one launch."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import results
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused
from registry.rules.common.sweeps import sweeps_of
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import is_bound, require_fit
from registry.schedule import Stage

_QUERIES = (1, 2, 4, 8, 16, 32, 64)
_KEYS = (16, 32, 64, 128)
_SHORT = 512  # Up to so many keys, one launch of a few blocks still beats three launches.
_RESULTS = 4096  # The most results of a block, whose threads hold them in registers.


@Traits(kind="cuda", visits_sweeps=True, essential=True)
def one_pass(stage: Stage, choose: Chooser) -> None:
    """It is the default, unless a few blocks would have many keys to go through."""
    if stage.definition.sweep is None and not _rewritten(stage, choose):
        return
    if not is_bound(stage):
        stage.bind(fused(stage, stage.loops), "blockIdx.x")
    require_fit(stage)


def _rewritten(stage: Stage, choose: Chooser) -> bool:
    if not (forms := sweeps_of(stage)) or any(x.product.dtype == "int32" for x in forms.values()):
        return False
    by_heads = 1 in forms and extent(forms[0].row) < min(extent(forms[1].row), 8)
    sweep, device = forms[by_heads], stage.target.limits
    rows = results(stage.definition) // extent(sweep.column)
    if not choose.whether(
        "one_pass", rows >= device.multiprocessors or extent(sweep.key) <= _SHORT
    ):
        return False
    most = min(2 * extent(sweep.row) - 1, max(_RESULTS // extent(sweep.column), 8))
    wanted = max(rows / device.multiprocessors / 2, 8)
    queries = choose.size("queries", [n for n in _QUERIES if n <= most], wanted)
    depth = extent(sweep.inner) + extent(sweep.column)
    offered = [n for n in _KEYS if n < 2 * max(extent(sweep.key), 16)]
    keys = choose.size("keys", offered, min(8192 / depth, 64))
    stage.rewrite("one_pass", queries=queries, keys=keys, heads=int(by_heads))
    return True
