"""What the operating system says of this machine, and how much of it this process may use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from registry.errors import TargetError

ROOT = Path("/")
# LLVM reads these of Arm's extensions nowhere, so they come from the kernel's list.
_ARM_FEATURES = {"dotprod": "asimddp", "i8mm": "i8mm", "bf16": "bf16"}
AMX_FEATURES = ("amx-tile", "amx-int8", "amx-bf16")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_FEW_CPUS = 4


def require_linux() -> None:
    system = str(sys.platform)
    if system != "linux":
        name = {"darwin": "macOS", "win32": "Windows"}.get(system, system)
        raise TargetError(
            f"tunebook compiles and runs kernels only on Linux, and this is {name}. "
            "Use a Linux container or virtual machine; a registry can be read anywhere."
        )


@functools.cache
def features() -> dict[str, bool]:
    """Whether this process can use each feature, by LLVM's name."""
    from llvmlite import binding

    listed = re.search(r"^Features\s*:(.*)", _read(ROOT / "proc/cpuinfo"), re.MULTILINE)
    arm = {ours: its in listed[1].split() for ours, its in _ARM_FEATURES.items()} if listed else {}
    found = {**binding.get_host_cpu_features(), **arm}
    if found.get("amx-tile") and not _permit_tiles():
        found |= {name: False for name in found if name.startswith("amx")}
    return found


def _permit_tiles() -> bool:
    """Linux kills a process that uses AMX without asking. Its consent covers all threads and
    forks, and no code is loaded without a look at `features`, so this is the one place to ask."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return str(sys.platform) == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@functools.cache
def cache_bytes() -> dict[str, int]:
    """The data caches that the system lists, as `l1`, `l2` and `l3`."""
    sizes = {}
    for folder in (ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kind, size, level = (_read(folder / name) for name in ("type", "size", "level"))
        if kind != "Instruction" and size[:-1].isdigit() and level in ("1", "2", "3"):
            sizes[f"l{level}"] = int(size[:-1]) << (20 if size.endswith("M") else 10)
    return sizes


def threads() -> int:
    """One for each physical core, as far as the affinity, the cgroup's quota and `OMP_NUM_THREADS`
    allow. Two threads of one core share its arithmetic, and only wait for each other."""
    cpus = allowed_cpus()
    # The topology of a small virtual machine is often made up, so there all CPUs count.
    cores = max(len(nodes_of_cores(cpus)), min(len(cpus), _FEW_CPUS))
    # That variable may list a count for each level of nesting.
    asked = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return within_quota(min(int(asked[1]), len(cpus)) if asked else cores)


def allowed_cpus() -> Collection[int]:
    """Hyperthreads count here."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)


def within_quota(threads: int) -> int:
    return min([threads, *_quotas(ROOT)])


def nodes_of_cores(cpus: Collection[int]) -> list[frozenset[int]]:
    """For each physical core of these CPUs, node by node, those of them on its NUMA node."""
    places = {cpu: _place(ROOT, cpu) for cpu in cpus}
    nodes = {node for node, _ in places.values()}
    members = {node: frozenset(cpu for cpu in cpus if places[cpu][0] == node) for node in nodes}
    return [members[node] for node, _ in sorted(set(places.values()))]


@functools.cache
def _place(root: Path, cpu: int) -> tuple[str, str]:
    """Its node and its core."""
    folder = root / f"sys/devices/system/cpu/cpu{cpu}"
    node = min((x.name for x in folder.glob("node[0-9]*")), default="")
    return node, _read(folder / "topology/thread_siblings_list") or str(cpu)


def free_memory() -> float:
    """Bytes that can be had without swapping, within the limits of the process's cgroups."""
    rooms = [limit - used for limit, used in _memory_limits()]
    return max(min([_field(ROOT / "proc/meminfo", "MemAvailable:", math.inf) * 1024, *rooms]), 0)


def total_memory() -> float:
    limits = [limit for limit, _ in _memory_limits()]
    return min([_field(ROOT / "proc/meminfo", "MemTotal:", math.inf) * 1024, *limits])


def _memory_limits() -> Iterator[tuple[float, float]]:
    """Each cgroup's limit, and what it holds besides the files that it could drop."""
    for folder in _cgroups(ROOT, "memory"):
        for limit, used, cached in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if (most := _field(folder / limit, "", math.inf)) < math.inf:
                yield most, _field(folder / used, "", 0) - _field(folder / "memory.stat", cached, 0)


@functools.cache
def _quotas(root: Path) -> list[int]:
    """In whole cores."""
    limits = (
        _read(folder / "cpu.max")
        or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        for folder in _cgroups(root, "cpu")
    )
    quotas = (re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit) for limit in limits)
    return [math.ceil(int(quota[1]) / int(quota[2])) for quota in quotas if quota]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of all above it, in both versions of cgroups."""
    groups = {"": "", controller: ""}
    for names, path in re.findall(r"^\d+:(.*?):/(.*)$", _read(root / "proc/self/cgroup"), re.M):
        groups |= {name: path for name in names.split(",") if name in groups}
    for mount, path in groups.items():
        yield from (root / "sys/fs/cgroup" / mount / x for x in (Path(path), *Path(path).parents))


def _field(path: Path, label: str, default: float) -> float:
    found = re.search(rf"^{label}\s*(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else default


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
