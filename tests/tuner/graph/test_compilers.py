"""Cold compiles use helper processes, and do not depend on them."""

import os
import sys

import pytest

from registry import Target, Workload
from registry.rules import default_schedule
from registry.target import host
from tests.tuner.search.processes import eventually
from tuner.build.compilers import Compilers
from tuner.kernel.code import compiled

SCHEDULES = [
    default_schedule(Workload.parse(f"dense(f32[n,{k}], const.f32[8,{k}])"), "cpu")
    for k in range(1, 9)
]
WITHIN = {"x0": (SCHEDULES[0].workload.inputs[0].shape[0], 16)}


def submitted(compilers):
    for schedule in SCHEDULES:
        compilers.submit([schedule], ["x1"], WITHIN)
    return compilers


@pytest.fixture(autouse=True)
def three_cores(monkeypatch, empty_cache):
    monkeypatch.setattr(host, "threads", lambda: 3)


def test_helpers_build_what_this_process_would_and_then_end():
    with Compilers(SCHEDULES[0].target, len(SCHEDULES)) as compilers:
        pool, _ = submitted(compilers)._helpers
        assert eventually(
            lambda: len(compilers._built) == len(SCHEDULES)
        )  # It is all left to them.
        pids = [worker._process.pid for worker in pool.workers]
        codes = compilers.results()
    assert codes == [[compiled(schedule, ["x1"], WITHIN)] for schedule in SCHEDULES]
    assert [os.path.exists(f"/proc/{pid}") for pid in pids] == [False, False]
    with Compilers(SCHEDULES[0].target, len(SCHEDULES)) as warm:
        assert (submitted(warm).results(), warm._helpers) == (codes, None)


@pytest.mark.parametrize("program", ["/bin/false", "/no/such/python"])
@pytest.mark.sampled
def test_without_helpers_it_builds_them_itself(monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    with Compilers(Target.host(), len(SCHEDULES)) as compilers:
        codes = submitted(compilers).results()
    assert codes == [[compiled(schedule, ["x1"], WITHIN)] for schedule in SCHEDULES]
