"""What the search proposes, on a machine that is a formula."""

import dataclasses
import random
import tracemalloc

import numpy as np
import pytest

from registry import Registry, Schedule, Task
from registry.dispatch.relatives import RelativeCache
from registry.rules import RULES, default_schedule, derive
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.runtime import jit
from tuner.search import leaderboard as leaderboard, resources as resources
from tuner.search.fingerprint import fingerprint
from tuner.search.learning.cost_model import Examples, Predictor
from tuner.search.learning.features import features
from tuner.search.seeds import seeds_from
from tuner.search.space import Space

TASK = Task(DENSE, TARGET)
DEFAULT = default_schedule(TASK.workload, TARGET)


def samples(count, seed):
    rng = random.Random(seed)
    return [Space(TASK).sample(rng) for _ in range(count)]


def test_four_trials_start_with_the_default_and_never_end_worse(db):
    machine = Machine(lambda schedule: 1.0 if schedule.trace == DEFAULT.trace else 2.0)
    (result,) = machine.tune([TASK], db, trials=4)
    assert machine.trials[0].trace == DEFAULT.trace == db.best(TASK).trace
    assert (len(machine.trials), result.trials, result.speedup, result.error) == (4, 4, 1, None)


def test_a_seed_reproduces_the_proposals():
    def programs(seed):
        with Registry(":memory:") as db:
            (machine := Machine()).tune([TASK], db, trials=26, seed=seed)
        return machine.programs

    assert programs(1) == programs(1) != programs(2)


def test_no_program_is_proposed_twice_and_stored_trials_count(db):
    machine = Machine(fault=lambda s: "crash" if fingerprint(s)[0] % 5 == 0 else None)
    results = [machine.tune([TASK], db, trials=n, seed=0)[0] for n in (12, 30, 30, 8)]
    assert [(r.trials, r.new_trials) for r in results] == [(12, 12), (30, 18), (30, 0), (30, 0)]
    assert len(set(machine.programs)) == len(machine.programs) == 30
    assert machine.starts == machine.closes == 2  # A spent budget starts no worker.
    assert results[1].best == results[2].best == db.best(TASK)
    assert results[1].default_seconds == results[2].default_seconds


def test_traces_that_mean_one_program_share_a_fingerprint():
    def split(factor):
        schedule = Schedule(TASK.workload, TARGET)
        schedule.anchor.split(schedule.anchor.loops[0], factor)
        return fingerprint(schedule)

    assert split(1) == split(500) == fingerprint(Schedule(TASK.workload, TARGET)) != split(4)


def test_the_search_beats_twice_as_many_random_samples(db):
    Machine().tune([TASK], db, trials=48, seed=0)
    assert cost(db.best(TASK).schedule) < min(cost(c.schedule) for c in samples(96, 0))


def test_the_model_ranks_unseen_candidates():
    def hidden(candidate):  # Nothing that the analytic estimate could know.
        return 1 + len(candidate.schedule.trace) % 64

    seen, unseen = samples(64, 1), samples(32, 2)
    own = Examples.of([c.features for c in seen], [hidden(c) for c in seen])
    predicted = Predictor(None, own, seen[0].features)(np.array([c.features for c in unseen]))
    assert np.corrcoef(predicted, [1 / hidden(c) for c in unseen])[0, 1] > 0.6


def test_a_relatives_best_schedule_is_among_the_first_trials(db):
    Machine().tune([TASK], db, trials=32, seed=0)
    other = Task("relu(dense(f32[127,509], const.f32[769,509]))", TARGET)
    seeds = seeds_from(db, Space(other), RelativeCache(db).nearest(other))
    (machine := Machine()).tune([other], db, trials=9, seed=0)
    assert {seed.fingerprint for seed in seeds} & set(machine.programs[1:5])


def test_a_relatives_decisions_reach_an_anchor_that_is_another_stage(db):
    theirs = Task("dense(f32[64,256], const.f32[256,256])", TARGET)
    ours = Task("dense(softmax(f32[64,256]), const.f32[256,256])", TARGET)
    db.commit(derive(theirs.workload, TARGET, {"s0.rows": 5}), seconds=1.0)
    default = default_schedule(ours.workload, TARGET)
    rows = f"{default.anchor.handle}.rows"
    assert rows != "s0.rows" and default.decisions[rows] != 5
    derived = seeds_from(db, Space(ours), RelativeCache(db).nearest(ours))[0]
    assert derived.schedule.decisions[rows] == 5


def test_the_registry_is_read_no_more_for_each_task_as_a_family_grows(db, monkeypatch):
    def task(rows):
        return Task(f"relu(f32[{rows}])", TARGET)

    db.commit_many((Schedule(task(n).workload, TARGET), 1.0) for n in range(1000, 1320))
    reads, read = [], db.relatives
    monkeypatch.setattr(db, "relatives", lambda *a, **k: reads.append(k) or read(*a, **k))
    relatives = RelativeCache(db)
    for rows in range(10, 19):
        nearest = relatives.nearest(task(rows))
        relatives.add(task(rows))
    assert [relative.sizes for relative in nearest] == [(17,), (16,), (15,), (14,), (13,)]
    assert len(reads) == 2
    db.commit(Schedule(task(5).workload, TARGET), seconds=1.0)  # As another process would.
    assert [relatives.nearest(task(4))[0].sizes for _ in range(4)][-1] == (5,)


def test_a_tiny_space_ends_early_and_says_why(db):
    (result,) = Machine().tune(["matmul(f32[1,1], f32[1,1])"], db, trials=1000)
    assert result.trials < 10
    assert (result.stop, result.error) == ("exhausted", None)
    assert "exhausted" in result.reason


def test_a_rule_of_ones_own_is_searched(db):
    def by_rows(stage, choose):
        stage.split(stage.loops[0], choose.one_of("rows", (2, 3, 5, 7)))

    machine = Machine(lambda schedule: 1 + abs(schedule.trace[0]["factors"][0] - 5))
    (result,) = machine.tune([TASK], db, trials=20, rules=(by_rows,))
    assert (result.trials, result.stop, result.speedup) == (4, "exhausted", 4)
    assert db.best(TASK).trace[0]["factors"] == [5]
    (result,) = Machine().tune([TASK], db, trials=8, rules=RULES)
    assert (result.new_trials, result.error) == (4, None)


def test_an_older_compilers_records_seed_the_search_but_do_not_count(db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tuner.backends.cpu.backend.CpuBackend.compiler", "older")
        Machine(lambda schedule: cost(schedule) / 100).tune([TASK], db, trials=10, seed=0)
    old = db.best(TASK)
    (result,) = (machine := Machine()).tune([TASK], db, trials=6, seed=1)
    assert len(machine.trials) == result.new_trials == 6
    assert db.best(TASK) == result.best
    assert result.best.seconds == pytest.approx(cost(result.best.schedule))
    assert result.best.seconds <= cost(old.schedule) * 1.0001


def test_a_damaged_record_is_passed_over(db):
    (first,) = Machine().tune([TASK], db, trials=3, seed=0)
    damaged = dataclasses.replace(
        first.best, id="f" * 32, original=None, trace_json='[{"op":"?"}]', score=1e-12
    )
    db.merge(records=[damaged])
    for trials in (3, 8):
        (result,) = Machine().tune([TASK], db, trials=trials, seed=0)
        assert (result.error, result.best.damage()) == (None, None)


def test_proposing_compiles_nothing_and_takes_no_more_memory_for_larger_weights(db, monkeypatch):
    def peak(size):
        tracemalloc.start()
        try:
            spec = f"dense(f32[128,{size}], const.f32[{size},{size}])"
            (result,) = Machine().tune([spec], db, trials=4, seed=0)
            assert (result.trials, result.error) == (4, None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.delattr(jit, "compile_object")
    assert peak(512) + 2**22 > peak(8192)  # 1 MB of weights, and 256 MB.


def test_features_of_a_huge_product_do_not_overflow():
    huge, small = (
        features(default_schedule(Task(spec).workload, TARGET))
        for spec in ("dense(f32[8192,14336], const.f32[8192,14336])", DENSE)
    )
    assert np.isfinite(huge).all()
    assert huge[1] == pytest.approx(np.log2(2 * 8192 * 14336 * 8192)) != small[1]
