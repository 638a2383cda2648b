"""Which relative's record is borrowed, and what it becomes."""

import pytest

from registry import Schedule, Target, Workload, dispatch, resolve
from registry.analysis.estimate import estimate
from registry.rules import default_schedule
from registry.store import Trial
from tests.registry.dispatch.support import AVX2, AVX512, dense, factors, tiled, tiling


def ask(db, workload, target=AVX512, **options):
    with dispatch(db, **options):
        return resolve(workload, target)


@pytest.mark.parametrize("rows", [1, 5, 47, 96, 1001])
def test_other_sizes_borrow_unless_sharing_is_off(db, rows):
    record = db.commit(tiled(dense(48, name="ffn")), seconds=1e-4)
    answer = ask(db, dense(rows))
    assert (answer.kind, answer.record, answer.schedule.workload) == ("shared", record, dense(rows))
    for fact in (record.id[:8], "ffn", "icelake-server", "f32[48,256]", "the default schedule"):
        assert fact in answer.explain()
    assert ask(db, dense(rows), share=False).kind == "default"


@pytest.mark.parametrize(
    ("stored", "asked"), [("{}", "relu({} + const.f32[512])"), ("tanh({})", "{}")]
)
def test_other_neighbours_borrow_the_anchor_and_are_fused(db, stored, asked):
    db.commit_manual([dense(48, stored)], tiling(6), AVX512)
    answer = ask(db, dense(48, asked))
    assert (answer.kind, factors(answer.schedule)) == ("shared", [6, 64])
    assert [stage.inlined for stage in answer.schedule.stages].count(False) == 1


def test_the_first_tier_of_targets_that_has_records_lends(db):
    db.commit(Schedule(dense(), "cuda -arch=sm_90"), seconds=1e-9)
    assert ask(db, dense()).kind == "default"
    for target, rows in (
        ("cpu -mcpu=haswell -threads=2", 48),
        ("cpu -mcpu=znver4 -threads=2", 48),
        ("cpu -mcpu=icelake-server -threads=8", 48),
        (AVX512, 480),
    ):
        record = db.commit(tiled(dense(rows), target=target), seconds=1e-3)
        answer = ask(db, dense())
        assert (answer.kind, answer.record, answer.schedule.target) == ("shared", record, AVX512)


def test_the_nearest_few_compete_from_every_registry(db, other):
    db.commit_many((tiled(dense(rows)), 1e-6 * rows) for rows in range(10, 400, 10))
    near = other.commit(tiled(dense(204)), seconds=204e-6)
    with dispatch(db, other):
        answer = resolve(dense(203), AVX512)
    lenders = {c.record.workload_hash for c in answer.candidates if c.record}
    assert lenders == {dense(rows).hash for rows in (200, 204, 210)}
    assert answer.record == near


def test_the_estimate_outranks_nearness(db):
    db.commit(tiled(dense(13), 1, 16), seconds=estimate(tiled(dense(13), 1, 16)))
    far = db.commit(tiled(dense(7), 7, 32), seconds=estimate(tiled(dense(7), 7, 32)))
    assert ask(db, dense(14)).record == far


@pytest.mark.parametrize("faster", [0, 1])
def test_scores_decide_between_schedules_that_look_alike(db, faster):
    schedules = [tiled(dense(40), 5), tiled(dense(90), 6)]
    records = [
        db.commit(schedule, seconds=estimate(schedule) * (1 if n == faster else 2))
        for n, schedule in enumerate(schedules)
    ]
    assert ask(db, dense(60)).record == records[faster]


def test_times_from_different_machines_are_not_compared(db):
    near = db.commit(tiled(dense(50), 6, target="cpu -mcpu=znver4 -threads=2"), seconds=1.0)
    db.commit(tiled(dense(500), 5, target="cpu -mcpu=znver5 -threads=2"), seconds=1e-6)
    assert ask(db, dense(48)).record == near


def test_the_default_beats_a_poor_schedule_and_that_is_a_miss(db):
    poor = db.commit(tiled(dense(1), 1, 16, parallel=False), seconds=1e-5)
    with dispatch(db) as block:
        answer = resolve(dense(128), AVX512)
    assert (answer.kind, answer.nearest, block.misses) == ("default", poor, [answer.task])
    assert [candidate.record for candidate in answer.candidates] == [None, poor]


def test_a_tuned_record_is_credited_with_having_beaten_the_default(db):
    run = db.start_run(AVX512, compiler="1")
    db.commit_trials(run, [Trial(tiled(dense(48), 2, 16), 1e-5)])
    assert ask(db, dense(50)).kind == "shared"


@pytest.mark.parametrize("wrap", ["{}", "relu({})"])
@pytest.mark.parametrize(("rows", "target"), [(128, AVX512), (1, AVX2)])
def test_a_record_that_the_rules_made_is_refitted(db, rows, target, wrap):
    db.commit(default_schedule(dense(rows), target), seconds=1e-4)
    answer = ask(db, dense(100, wrap))
    assert answer.kind == "shared"
    assert estimate(answer.schedule) < 1.12 * estimate(default_schedule(dense(100, wrap), AVX512))


def test_steps_that_do_not_fit_are_declined_without_a_warning(db, recwarn):
    spec = "conv2d(f32[1,16,12,12], const.f32[16,16,3,3], stride={})"
    schedule = Schedule(spec.format(1), AVX512)
    schedule.anchor.rewrite("winograd", tile=2)
    record = db.commit(schedule, seconds=1e-4)
    answer = ask(db, spec.format(2))
    assert (answer.kind, answer.nearest, len(recwarn)) == ("default", record, 0)
    assert "do not fit" in answer.explain()


def test_empty_workloads_lend_and_borrow(db):
    db.commit(tiled(dense(0)), seconds=1e-7)
    assert ask(db, dense(6)).kind == "shared"
    assert ask(db, Workload.parse("dense(f32[4,0], const.f32[8,0])")).kind == "shared"
    across = Schedule("sum(f32[4,64], axis=1)", AVX512)
    across.anchor.vectorize(across.anchor.loops[-1])
    db.commit(across, seconds=1e-7)
    assert ask(db, "sum(f32[4,0], axis=1)").kind == "shared"


ONE_THREAD = Target.parse("cpu -mcpu=icelake-server -threads=1")
LARGE = Workload.parse("dense(f32[1024,4096], const.f32[4096,4096])")


def reordered(workload):
    """Rows outermost, so that every tile of rows streams all the weights again."""
    schedule = tiled(workload, target=ONE_THREAD)
    schedule.anchor.reorder(*schedule.anchor.loops[1::-1])
    return schedule


@pytest.mark.parametrize(
    ("better", "worse", "factor"),
    [
        pytest.param(tiled(dense(), 6, 64), tiled(dense(), 6, 52), 1.1, id="wasted lanes"),
        pytest.param(tiled(dense(), 6, 64), tiled(dense(), 1, 16), 4, id="latency"),
        pytest.param(tiled(dense(), 6, 64), tiled(dense(), 12, 64), 1.3, id="spills"),
        pytest.param(tiled(dense()), tiled(dense(), parallel=False), 1.8, id="an idle core"),
        pytest.param(tiled(dense(), 1, 256), tiled(dense(), 1, 240), 1.02, id="imbalance"),
        pytest.param(tiled(dense()), tiled(dense(), pack=False), 3, id="gathers"),
        pytest.param(tiled(LARGE, target=ONE_THREAD), reordered(LARGE), 1.5, id="cache"),
        pytest.param(
            tiled(dense(6)), tiled("dense(f32[6,256], f32[512,256])"), 1.5, id="packing each call"
        ),
    ],
)
def test_the_estimate_knows_what_slows_a_kernel(better, worse, factor):
    assert estimate(worse) > factor * estimate(better)


def test_a_default_that_won_its_search_lends_the_rules_and_not_its_blocks(db):
    target = "cpu -mcpu=znver3 -threads=2"
    home = Workload.parse("dense(f32[952,384], const.f32[384,384])")
    asked = Workload.parse("dense(f32[1500,2048], const.f32[512,2048])")
    default = default_schedule(home, target)
    default.decisions = {}
    db.commit_trials(db.start_run(target, compiler="1"), [Trial(default, 2e-3)])
    answer = ask(db, asked, target)
    assert answer.kind == "shared"
    assert answer.schedule.trace == default_schedule(asked, target).trace
