"""The limits and features that the system states, and the names of CPUs."""

import math
import os

import pytest
from llvmlite import binding

from registry import Target
from registry.errors import TargetError
from registry.target import ISAS, host

GROUPS = "sys/fs/cgroup"
MEMINFO = {"proc/meminfo": "MemTotal: 8000 kB\nMemFree: 10 kB\nMemAvailable: 6000 kB"}
V2 = {"proc/self/cgroup": "0::/pod/job"}
V1 = {"proc/self/cgroup": "5:memory:/pod/job\n4:cpu,cpuacct:/pod/job\n3:cpuset:/other"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def quota(folder, microseconds):
    prefix = f"{GROUPS}/cpu/{folder}/cpu.cfs"
    return {f"{prefix}_quota_us": microseconds, f"{prefix}_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        (V2 | {f"{GROUPS}/pod/job/cpu.max": "max 100000"}, 16),
        (V2 | {f"{GROUPS}/pod/job/cpu.max": "250000 100000"}, 3),
        (V2 | {f"{GROUPS}/pod/job/cpu.max": "800 100", f"{GROUPS}/pod/cpu.max": "50 100"}, 1),
        (V1 | quota("pod/job", 400000), 4),
        (V1 | quota("pod/job", -1), 16),
        (V1 | quota(".", 200000), 2),  # A container sees its own group at the top.
    ],
)
def test_threads_follow_the_quota(system, files, threads):
    system(files)
    assert host.threads() == threads


@pytest.mark.parametrize(
    ("value", "threads"), [("3", 3), (" 4,2", 4), ("99", 16), ("0", 16), ("", 16), ("all", 16)]
)
def test_threads_follow_omp_num_threads(system, monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert host.threads() == threads


def memory(folder, limit, used, cached):
    files = zip(limit, (5000, 3000), strict=True)
    stat = {f"{folder}/memory.stat": f"active_file 7\n{cached} {used}"}
    return {f"{folder}/memory.{name}": size for name, size in files} | stat


@pytest.mark.parametrize(
    ("files", "total", "free"),
    [
        ({}, math.inf, math.inf),
        (MEMINFO | V2 | {f"{GROUPS}/pod/memory.max": "max"}, 8000 << 10, 6000 << 10),
        (
            MEMINFO | V2 | memory(f"{GROUPS}/pod", ("max", "current"), 500, "inactive_file"),
            5000,
            2500,
        ),
        (
            V1
            | memory(
                f"{GROUPS}/memory", ("limit_in_bytes", "usage_in_bytes"), 1, "total_inactive_file"
            ),
            5000,
            2001,
        ),
    ],
)
def test_memory_follows_the_tightest_limit(system, files, total, free):
    system(files)
    assert (host.total_memory(), host.free_memory()) == (total, free)


def test_arm_extensions_come_from_the_kernel(system):
    system({"proc/cpuinfo": "processor\t: 0\nFeatures\t: fp asimd asimddp svei8mm\n"})
    features = host.features.__wrapped__()
    assert (features["dotprod"], features["i8mm"]) == (True, False)


def test_every_arm_extension_that_kernels_use_can_be_detected(system, monkeypatch):
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: {"neon": True})
    system({"proc/cpuinfo": "Features\t: fp asimd asimddp sve svebf16 i8mm bf16\n"})
    features = host.features.__wrapped__()
    assert [name for name in ISAS["neon"].extensions if not features.get(name)] == []


def test_llvm_reports_on_every_x86_feature_that_kernels_use():
    if Target.host().machine != "x86_64":
        pytest.skip("this machine is not x86")
    sets = [isa for isa in ISAS.values() if isa.machine == "x86_64"]
    assert {name for isa in sets for name in isa.features + isa.extensions} <= set(host.features())


@pytest.mark.parametrize(
    ("name", "isa", "extensions"),
    [
        ("lunarlake", "avx2", {"avxvnni"}),
        ("core_4th_gen_avx", "avx2", set()),
        ("znver5", "avx512", {"avx512vnni", "avx512bf16"}),
        ("diamondrapids", "avx512", {"avx512vnni", "avx512bf16", *host.AMX_FEATURES}),
        ("goldmont-plus", "sse2", set()),
        ("cortex-a53", "neon", set()),
        ("neoverse-n1", "neon", {"dotprod"}),
        ("ampere1b", "neon", {"dotprod", "i8mm", "bf16"}),
    ],
)
def test_cpus_go_by_llvms_names(name, isa, extensions):
    target = Target.parse(f"cpu -mcpu={name}")
    assert target.is_host or (target.isa, target.extensions) == (isa, extensions)


def test_an_unknown_cpu_is_refused():
    with pytest.raises(TargetError, match="unknown CPU 'abacus'"):
        Target.parse("cpu -mcpu=abacus")


def two_sockets():
    """Eight cores. The second hyperthread of each has the number of the first plus 8."""
    files = {}
    for cpu in range(16):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"{folder}/node{cpu % 2}/cpulist"] = ""
    return files


def test_hyperthreads_do_not_count_unless_they_are_asked_for(system, monkeypatch):
    system(two_sockets())
    assert host.threads() == 8
    monkeypatch.setenv("OMP_NUM_THREADS", "12")
    assert host.threads() == 12


def test_cores_are_listed_node_by_node(system):
    system(two_sockets())
    assert host.nodes_of_cores({0, 1, 2, 8, 9}) == [{0, 2, 8}, {0, 2, 8}, {1, 9}]
