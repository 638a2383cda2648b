"""Which schedules a dynamic kernel gets from dispatch, and how they share their constants."""

import random

import numpy as np
import pytest

import tuner
from registry import Registry, Schedule, Task, Workload, dispatch
from registry.dispatch import MissWarning
from registry.errors import DispatchError
from registry.rules import default_schedule, sample
from tuner.backends.cpu import codegen
from tuner.kernel import code, samples, variants
from tuner.runtime import jit
from tuner.search.tasks import gather, sweep

LAYER = Workload.parse("dense(f32[n,24], const.f32[40,24])")
LARGE = Workload.parse("dense(f32[n,512], const.f32[384,512])")


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry


def store(db, workload, *sizes, target="cpu", seed=0):
    schedules = (sample(workload.bind(n=n), target, random.Random(seed + n)) for n in sizes)
    return db.commit_many((schedule, 1.0) for schedule in schedules)


def compiled(*sources, workload=LAYER, **options):
    with dispatch(*sources, **options) as block:
        return tuner.compile(workload), block


def by_hand(task, sch):
    sch.anchor.vectorize(sch.anchor.split(sch.anchor.loops[-1], 8)[1])
    return True


def test_stored_sizes_are_exact_and_serve_the_sizes_near_them(db):
    one, thirteen, hundred = store(db, LAYER, 1, 13, 100)
    store(db, Workload.parse("relu(dense(f32[n,24], const.f32[40,24]))"), 50)
    store(db, Workload.parse("dense(f32[n,25], const.f32[40,25])"), 20)
    kernel, block = compiled(db, on_miss="error")
    assert [s["n"] for s in kernel.samples][:3] == [1, 13, 100]
    assert not block.untuned and len(block.resolutions) == 3
    for n, record in {0: one, 1: one, 7: thirteen, 13: thirteen, 50: hundred}.items():
        answer = kernel.resolution_for(n=n)
        assert (answer.kind, answer.record) == ("exact" if n in (1, 13) else "shared", record)
        assert (answer.task.workload, answer.schedule.trace) == (LAYER.bind(n=n), record.trace)
        assert kernel.at(n=n).resolution.record == record
    assert "variant for n=13" in kernel.resolution_for(n=7).explain()


def test_a_size_far_from_the_tuned_ones_gets_its_own_variant_and_is_no_miss(db):
    store(db, LAYER, 1)
    kernel, block = compiled(db, share=False, on_miss="error")
    assert [kernel.resolution_for(n=n).kind for n in (1, 5000)] == ["exact", "default"]
    assert not block.misses


def call(kernel, n):
    weights = np.ones((40, 24), "float32")
    assert (kernel(np.ones((n, 24), "float32"), weights) == 24).all()


def test_a_call_that_runs_a_default_is_a_miss_of_each_block_around_the_compile(db):
    store(db, LAYER, 1)
    with dispatch(db) as outer:
        kernel, inner = compiled(share=False)
    for n in (0, 1, 3000, 3000, 3001):
        call(kernel.with_constants({}), n)
    expected = [LAYER.bind(n=3000), LAYER.bind(n=3001)]
    assert [[task.workload for task in b.misses] for b in (outer, inner)] == [expected] * 2


def test_a_call_that_would_run_a_default_obeys_on_miss(db):
    store(db, LAYER, 1)
    strict, warning = (compiled(db, share=False, on_miss=how)[0] for how in ("error", "warn"))
    call(strict, 1)
    for attempt in [lambda: call(strict, 3000), lambda: strict.at(n=3000)] * 2:
        with pytest.raises(DispatchError, match="3000"):
            attempt()
    with pytest.warns(MissWarning) as caught:
        for n in (1, 3000, 3000):
            call(warning, n)
    assert len(caught) == 1


def test_a_handler_is_asked_while_compiling_for_the_sizes_without_an_answer(db):
    store(db, LAYER, 1)

    def handler(task):
        by_hand(task, schedule := Schedule(task.workload, task.target))
        return schedule

    kernel, block = compiled(db, share=False, on_miss=handler)
    assert kernel.resolution_for(n=3000).source == "on_miss"
    assert len(block.misses) == len(kernel.samples) - 1


def test_a_shared_layout_never_makes_a_tuned_size_a_miss(db):
    task = Task.of(LARGE, "cpu -mcpu=haswell -isa=avx2 -threads=2")
    store(db, LARGE, 1, target=task.target)
    with dispatch(db, share=False):
        found, _ = samples.resolve_samples(task)
    assert [sample.resolution.kind for sample in found] == ["exact", "default", "default"]
    choices = variants.reconcile(task, found, {"x1": np.ones((384, 512), "float32")})
    assert choices[0].origin == 0 and any(choice.how != "kept" for choice in choices)


def test_of_many_stored_sizes_a_spread_is_kept(db):
    db.commit_many((Schedule(LAYER.bind(n=n)), 1.0) for n in (*range(40), 500, 4000))
    kept = [sizes["n"] for sizes in compiled(db)[0].samples]
    assert len(kept) == samples.MOST_STORED and {1, 500, 4000} <= set(kept) and 0 not in kept


@pytest.mark.parametrize(
    ("spec", "target"),
    [
        ("relu(dense(f32[n,24], const.f32[40,24]))", "cpu"),
        (LAYER.spec, "cpu -threads=77"),
        ("dense(f32[n,25], const.f32[41,25])", "cpu"),
    ],
)
def test_relatives_are_shared(db, spec, target):
    record = db.commit(default_schedule(Workload.parse(spec).bind(n=13), target), seconds=1.0)
    kernel, block = compiled(db)
    assert record in [kernel.resolution_for(**sizes).record for sizes in kernel.samples]
    assert not block.misses
    assert compiled(db, share=False)[1].misses == [Task(LAYER)]


def test_a_miss_is_one_task_that_tune_takes_with_sizes(db):
    kernel, block = compiled(db)
    assert len(kernel.samples) == 3 and kernel.resolution_for(n=9).kind == "default"
    assert [t.workload for t in sweep(gather(block, "cpu"), {"n": [9]})] == [LAYER.bind(n=9)]
    with pytest.raises(DispatchError, match=r"tune it at samples, such as dims=\{'n': \[1, "):
        compiled(db, on_miss="error")
    with pytest.warns(MissWarning) as warned:
        compiled(db, on_miss="warn")
    assert len(warned) == 1


def test_a_miss_handler_may_schedule_the_workload_or_store_sizes(db):
    kernel, _ = compiled(db, on_miss=lambda task: Schedule(task))
    assert kernel.resolution_for(n=3).source == "on_miss"
    kernel, _ = compiled(db, on_miss=lambda task: store(db, task.workload, 3).clear())
    assert kernel.resolution_for(n=3).kind == "exact"


def test_manual_schedules_serve_every_size(db):
    schedule = Schedule(LAYER)
    by_hand(None, schedule)
    store(db, LAYER, 13)
    kernels = [compiled(by_hand, db)[0], tuner.compile(LAYER, schedule=schedule)]
    db.commit_manual([LAYER], by_hand)
    for kernel in (*kernels, compiled(db)[0]):
        for n in (0, 13, 999):
            answer = kernel.resolution_for(n=n)
            assert (answer.kind, answer.schedule.trace) == ("manual", schedule.trace)
            assert "manual" in answer.explain()
        assert (kernel(np.ones((3, 24), "float32"), np.ones((40, 24), "float32")) == 24).all()


def test_a_schedule_made_for_one_size_serves_the_others():
    schedule = sample(LAYER.bind(n=13), "cpu", random.Random(0))
    kernel = tuner.compile(LAYER, schedule=schedule)
    assert kernel.resolution_for(n=100).schedule.trace == schedule.trace


def test_an_earlier_source_keeps_its_sizes(db):
    (record,) = store(db, LAYER, 13)
    kernel, _ = compiled(db, by_hand)
    assert kernel.resolution_for(n=13).record == record
    assert kernel.resolution_for(n=9000).kind == "manual"


def test_a_function_that_needs_numbers_is_asked_at_the_samples():
    def when_large(task, sch):
        return task.workload.flops > 1e6 and by_hand(task, sch)

    def needs_a_fixed_size(task, sch):
        sch.anchor.unroll(sch.anchor.loops[0])
        return True

    kernel, _ = compiled(when_large)
    assert [kernel.resolution_for(n=n).kind for n in (1, 9000)] == ["default", "manual"]
    with pytest.raises(DispatchError, match="needs_a_fixed_size failed"):
        compiled(needs_a_fixed_size)


def test_the_large_default_is_large_enough_for_threads():
    kernel = tuner.compile("f32[n] + f32[n]", "cpu -threads=2")
    assert ["parallel" in str(kernel.at(n=n).schedule) for n in (100, 10**7)] == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_large_weights_are_held_once_and_a_second_start_lowers_nothing(
    db, seed, empty_cache, monkeypatch
):
    w, x = (np.random.default_rng(0).random((n, 512), "float32") for n in (384, 100))
    records = store(db, LARGE, 1, 13, 100, seed=seed)
    with dispatch(db):
        kernel = tuner.compile(LARGE, constants={"x1": w})
        code._cached.cache_clear()
        for module, name in [(variants, "lower"), (codegen, "generate"), (jit, "compile_object")]:
            monkeypatch.delattr(module, name)
        assert tuner.compile(LARGE, constants={"x1": w}).source == kernel.source
    assert len({id(array) for module in kernel.modules for array in module.bound}) == 1
    answers = [kernel.resolution_for(n=n) for n in (1, 13, 100)]
    assert "exact" in [answer.kind for answer in answers]
    for n, answer, record in zip((1, 13, 100), answers, records, strict=True):
        np.testing.assert_allclose(kernel(x[:n]), x[:n] @ w.T, rtol=1e-4)
        assert (answer.kind == "exact") == (answer.schedule.trace == record.trace)
        assert answer.kind == "exact" or "one packed layout" in answer.explain()
