"""GPU schedules in dispatch: the estimate, and records carried to other sizes."""

import pytest

from registry import Registry, Schedule, Workload, dispatch, resolve
from registry.analysis.estimate import estimate
from registry.rules import default_schedule, derive

CUDA = "cuda -arch=sm_90"


def matmul(m, n=2048, k=2048, around="{}"):
    return Workload.parse(around.format(f"matmul(f32[{m},{k}], f32[{k},{n}])"))


def tiled(workload, results, threads, target=CUDA, **more):
    sizes = {"results0": results, "results1": results, "threads0": threads, "threads1": threads}
    return derive(workload, target, {f"s0.{name}": n for name, n in (sizes | more).items()})


def test_the_estimate_prefers_register_tiles_full_devices_and_coalesced_reads():
    big, small = matmul(2048), matmul(128, 128, 512)
    assert estimate(tiled(big, 8, 16)) < estimate(tiled(big, 1, 16)) < estimate(Schedule(big, CUDA))
    assert estimate(tiled(small, 2, 8)) < estimate(tiled(small, 8, 16))

    def rows(axis, across):
        workload = Workload.parse(f"sum(f32[32768,32768], axis={axis})")
        decisions = {"s0.split_reduction": False, "s0.cross_thread": across}
        return estimate(derive(workload, CUDA, decisions))

    assert rows(1, True) < rows(1, False)
    assert rows(0, False) < rows(0, True)


@pytest.mark.parametrize("workload", [matmul(4096), matmul(2001), matmul(2048, around="relu({})")])
def test_a_record_serves_other_sizes_and_epilogues(workload):
    with Registry(":memory:") as db:
        record = db.commit(tiled(matmul(2048), 8, 16, depth0=16), seconds=1e-3)
        with dispatch(db):
            resolution = resolve(workload, CUDA)
            assert resolve(workload, "cpu").kind == "default"
    assert (resolution.kind, resolution.record.id) == ("shared", record.id)
    assert str(resolution.schedule).count("threadIdx.x") == 1


def test_the_default_beats_a_record_that_would_leave_the_device_idle():
    with Registry(":memory:") as db:
        lent = Schedule(matmul(2048), CUDA)
        lent.anchor.bind(lent.anchor.loops[0], "blockIdx.x")
        db.commit(lent, seconds=1.0)
        with dispatch(db):
            resolution = resolve(matmul(1024), CUDA)
    assert resolution.schedule.trace == default_schedule(matmul(1024), CUDA).trace


def test_a_record_too_large_for_another_gpu_is_refitted_to_it():
    with Registry(":memory:") as db:
        db.commit(tiled(matmul(2048), 8, 16, depth0=64), seconds=1e-3)
        with dispatch(db):
            schedule = resolve(matmul(2048), "cuda -arch=sm_61").schedule
    assert schedule.decisions["s0.depth0"] < 64
