"""Inside a strict block, no source can serve a rewrite that mixes elements."""

import pytest

from registry import Schedule, Workload, dispatch, resolve
from registry.errors import ArgumentError, DispatchError
from registry.rules import default_schedule
from tests.registry.dispatch.support import AVX2

CONV = Workload.parse("conv2d(f32[n,32,24,24], const.f32[32,32,3,3], padding=1)")
ONE, TWO = CONV.bind(n=1), CONV.bind(n=2)


def winograd(task, sch):
    sch.anchor.rewrite("winograd", tile=2)
    return True


def mixing(workload):
    winograd(None, schedule := Schedule(workload, AVX2))
    return schedule


@pytest.mark.parametrize("pinned", [False, True])
def test_the_best_strict_record_is_served_and_lent(db, pinned):
    fast, *_ = db.commit_many([(mixing(ONE), 1)] * 5)
    plain = db.commit(default_schedule(ONE, AVX2, strict=True), seconds=2)
    if pinned:
        db.pin(fast)
    with dispatch(db):
        assert resolve(ONE, AVX2).record == fast
        with dispatch(strict=True), dispatch(strict=False):
            exact, shared = resolve(ONE, AVX2), resolve(TWO, AVX2)
    assert (exact.kind, exact.record, shared.record) == ("exact", plain, plain)
    assert ("not strict" in exact.explain()) == pinned
    assert all(candidate.schedule.is_strict for candidate in shared.candidates)


def test_without_a_strict_record_it_is_a_miss(db):
    db.commit(mixing(ONE), seconds=1)
    with dispatch(db, strict=True) as block:
        assert all(resolve(workload, AVX2).schedule.is_strict for workload in (ONE, TWO))
    assert len(block.misses) == 2


def test_a_function_or_a_handler_that_mixes_is_refused():
    handled = dispatch(on_miss=lambda task: mixing(task.workload), strict=True)
    for block in (dispatch(winograd, strict=True), handled):
        with block, pytest.raises(DispatchError, match="strict=True"):
            resolve(ONE, AVX2)
    with pytest.raises(ArgumentError, match="strict must be True or False"):
        dispatch(strict="yes")
