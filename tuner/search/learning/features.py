"""A schedule as a row of numbers for the cost model, made without lowering it.

Most features are for one arithmetic operation of the workload, so that what is learned on one size
carries to others. Counts are Python's own numbers and are stored as logarithms, so none overflows.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from registry.analysis.estimate import estimate_stages
from registry.analysis.gpu_estimate import estimate_launches, limits, resident_blocks
from registry.analysis.launch_profile import profile
from registry.analysis.summarize import summarize
from registry.analysis.summary import Access, StageSummary
from registry.schedule import Schedule
from registry.target import Caches

Rows: TypeAlias = npt.NDArray[np.float32]

ESTIMATE = 0  # The column of the analytic estimate.
_WHOLE, _STAGE, _ACCESS, _DECISIONS = 16, 22, 11, 128
_STAGES_KEPT, _READS_KEPT, _LAUNCHES_KEPT = 2, 2, 3
_EACH_STAGE = _STAGE + (_READS_KEPT + 1) * _ACCESS
DECISIONS = slice(-_DECISIONS, None)  # The columns that `decision_features` gives.
WIDTH = _WHOLE + _STAGES_KEPT * _EACH_STAGE + _DECISIONS


def features(schedule: Schedule) -> Rows:
    """The whole kernel, then its busiest stages or launches, then the rules' decisions."""
    values = _gpu_values(schedule) if schedule.target.is_gpu else _cpu_values(schedule)
    row = np.zeros(WIDTH, np.float32)
    row[: len(values)] = values
    row[DECISIONS] = decision_features([schedule.decisions])[0]
    return row


def _gpu_values(schedule: Schedule) -> list[float]:
    device, work = schedule.target.limits, max(schedule.workload.flops, 1)
    launches = [launch for launch in profile(schedule.plan) if not launch.constant]
    launches.sort(key=lambda launch: -max(limits(launch, device)))
    values = [_log(estimate_launches(launches, device) / work * 1e12), _log(work), len(launches)]
    for x in launches[:_LAUNCHES_KEPT]:
        resident, share = resident_blocks(x, device), x.blocks * x.warps / work
        waves = x.blocks / (resident * device.multiprocessors)
        sizes = (x.blocks, x.threads, x.shared_bytes, x.accumulators, x.registers, resident, waves)
        counts = (x.arithmetic, x.accesses, x.wavefronts, x.sectors, x.barriers, x.shuffles)
        values += [*map(_log, sizes), *(_log(count * share) for count in counts)]
        values += [_log(cycles / work) for cycles in limits(x, device)]
        values += [_log(x.waits), resident * x.warps, waves / math.ceil(waves), x.threads / x.warps]
    return values


def _cpu_values(schedule: Schedule) -> list[float]:
    everything = summarize(schedule.plan, schedule.target)
    stages = sorted((s for s in everything if not s.constant), key=lambda s: -s.points)
    work, caches = max(schedule.workload.flops, 1), schedule.target.caches
    values = _whole(stages, estimate_stages(everything, schedule.target), work, caches)
    for stage in stages[:_STAGES_KEPT]:
        values += _stage(stage, work, caches)
    return values


def decision_features(decisions: Sequence[Mapping[str, object]]) -> Rows:
    """A row for each set of decisions. Names are hashed to columns, so users' rules count too."""
    rows = []
    for chosen in decisions:
        row = [0.0] * _DECISIONS
        for name, value in chosen.items():
            scalar = value if isinstance(value, int | float | str) else str(value)
            column, code = _encoded(name, scalar)
            row[column] += code
        rows.append(row)
    return np.array(rows, np.float32).reshape(-1, _DECISIONS)


@functools.lru_cache(maxsize=8192, typed=True)
def _encoded(name: str, value: float | str) -> tuple[int, float]:
    code = _checksum(value) % 997 / 100 if isinstance(value, str) else _log(abs(value) + 1)
    return _checksum(name) % _DECISIONS, 1 + code


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _whole(stages: list[StageSummary], seconds: float, work: int, caches: Caches) -> list[float]:
    def share(amounts: Iterable[float]) -> float:
        return _log(sum(amounts) / work)

    packs = [pack for stage in stages for pack in stage.packs if not pack.constant]
    roots = [stage for stage in stages if not stage.enclosing]
    return [
        _log(seconds / work * 1e12),
        _log(work),
        len(stages),
        len(roots),
        _log(sum(stage.parallelism.regions for stage in roots)),
        share(stage.points for stage in stages),
        share(stage.vectors for stage in stages),
        share(stage.vectors / stage.parallelism.busy for stage in stages),
        share(stage.points for stage in stages if stage.lanes == 1),
        share(stage.vectors * stage.body.transcendentals for stage in stages),
        share(stage.outputs for stage in roots),
        share(pack.runs * pack.elements for pack in packs),
        share(pack.runs * pack.elements for pack in packs if pack.stride != 1),
        share(s.traffic(a, caches.l1) for s in stages for a in s.streams),
        share(s.traffic(a, caches.l2) for s in stages for a in s.streams),
        _log(sum(tile.vectors for stage in stages for tile in stage.tiles)),
    ]


def _stage(stage: StageSummary, work: int, caches: Caches) -> list[float]:
    reads = [access for access in stage.accesses if access.role == "read"]
    reads.sort(key=lambda access: access.stride == 0)  # The vector operand, then the broadcast one.
    loads = sum(t.steps * t.accesses(access) for t in stage.tiles for access in reads)
    issued, full = max(stage.vectors, 1), stage.tiles[0]
    own = stage.levels[stage.enclosing :]
    unrolled = math.prod(x.extent for x in own if x.mark == "unroll" and x.reduces)
    values = [
        _log(stage.points / work),
        _log(stage.points / max(stage.outputs, 1)),
        _log(stage.runs),
        _log(stage.lanes),
        stage.lane_use,
        _log(full.vectors),
        _log(full.copies.get(len(stage.levels) - 1, 1)),
        full.steps * full.vectors / issued,
        len(stage.tiles),
        _log(stage.accumulators),
        _log(stage.registers),
        _log(stage.chain),
        _log(unrolled),
        _log(stage.tile_bytes),
        loads / issued,
        stage.masked,
        sum(stage.body),
        stage.body.selections,
        sum(stage.epilogue),
        _log(stage.parallelism.tasks),
        stage.parallelism.busy,
        _log(stage.vectors / max(stage.parallelism.tasks * stage.parallelism.regions, 1)),
    ]
    for access in reads[:_READS_KEPT]:
        values += _access(stage, access, caches)
    values += [0.0] * (_EACH_STAGE - _ACCESS - len(values))
    return values + _access(stage, stage.accesses[-1], caches)


def _access(stage: StageSummary, access: Access, caches: Caches) -> list[float]:
    walk, points = access.walk, max(stage.points, 1)
    # What is read between two uses of one element decides which cache it comes from.
    idle = [d for d, x in enumerate(stage.levels) if x.extent > 1 and not walk.moves[d]]
    serial = [d for d in idle if stage.levels[d].mark not in ("unroll", "vectorize")]
    reused = serial[-1] if serial else -1
    return [
        -2 if access.stride is None else _log(abs(access.stride)),
        access.constant,
        access.packed + 2 * access.local,
        access.prefetched,
        _log(walk.bytes[0]),
        _log(walk.bytes[reused + 1]),
        _log(stage.footprints[reused + 1]),
        _log(stage.levels[reused].extent if serial else 1),
        _log(walk.bytes[reused + 1] / max(walk.elements[reused + 1] * access.item_bytes, 1)),
        _log(stage.traffic(access, caches.l1) / points),
        _log(stage.traffic(access, caches.l2) / points),
    ]


def _log(value: float) -> float:
    """A logarithm that maps zero to a value below that of any real amount."""
    return math.log2(value) if 0 < value < math.inf else -64.0
