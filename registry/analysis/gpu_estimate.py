"""An analytic estimate of a GPU schedule's time, from a generic multiprocessor's resources.

Only ratios between estimates are used. The constants are round figures, fitted to no device.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from registry.analysis.launch_profile import SECTOR, LaunchProfile
from registry.target.gpu import THREAD_REGISTERS, WARP, DeviceLimits

_HERTZ = 1.6e9
_LAUNCH = 3000
_SCHEDULERS = 4
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 2048, 32
# Bytes a cycle that each multiprocessor can draw.
_CACHE_BANDWIDTH, _MEMORY_BANDWIDTH = 32, 12
_WAIT, _BARRIER, _SHUFFLE = 500, 40, 25
_OVERLAP = 3  # The resources' cycles are joined by a p-norm: the longest hides most of the others.


class ResourceCycles(NamedTuple):
    """The cycles that a launch would take if each resource were the only scarce one."""

    issue: float
    shared: float
    cache: float
    memory: float
    latency: float


def estimate_launches(launches: Iterable[LaunchProfile], device: DeviceLimits) -> float:
    """Roughly the seconds of one call. Always positive."""
    each = [limits(launch, device) for launch in launches if not launch.constant]
    cycles = sum(sum(limit**_OVERLAP for limit in own) ** (1 / _OVERLAP) for own in each)
    return float(cycles + _LAUNCH * max(len(each), 1)) / _HERTZ


def resident_blocks(launch: LaunchProfile, device: DeviceLimits) -> int:
    """How many blocks one multiprocessor holds at a time."""
    threads = launch.warps * WARP
    by_registers = device.registers // int(min(launch.registers, THREAD_REGISTERS) * threads)
    by_shared = device.shared_bytes // max(launch.shared_bytes, 1)
    return max(min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // threads, by_registers, by_shared), 1)


def limits(launch: LaunchProfile, device: DeviceLimits) -> ResourceCycles:
    blocks = -(-launch.blocks // device.multiprocessors)  # On the busiest multiprocessor.
    warps = blocks * launch.warps
    room = min(THREAD_REGISTERS, device.registers / launch.threads)
    spilling = 1 + 4 * max(launch.registers - room, 0) / launch.registers
    instructions = (launch.arithmetic + launch.accesses + 2 * launch.shuffles) * spilling
    alone = 1.25 * instructions + _WAIT * launch.waits
    alone += _BARRIER * launch.barriers + _SHUFFLE * launch.shuffles
    return ResourceCycles(
        issue=warps * instructions / _SCHEDULERS,
        shared=warps * launch.wavefronts,
        cache=warps * launch.sectors * SECTOR / _CACHE_BANDWIDTH,
        memory=launch.distinct_bytes / _MEMORY_BANDWIDTH / device.multiprocessors,
        latency=-(-blocks // resident_blocks(launch, device)) * alone,
    )
