"""Any trace, shared to any size of its family or another neighbour, is right or is declined."""

import math
import random

import pytest

from registry import Registry, Workload, dispatch, resolve
from registry.rules import sample
from tests.tuner.random_cases import random_steps
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

# `a`, `b` and `c` are sizes, `n` may also be 0, and `s` is a stride.
FAMILIES = (
    "dense(f32[{n},{a}], const.f32[{b},{a}])",
    "matmul(f64[{s},{a},{n}], f64[{s},{n},{b}])",
    "dense(i8[{a},{b}], const.i8[{c},{b}])",
    "conv2d(f32[{s},{a},{b},9], const.f32[{c},{a},3,3], padding=1)",
    "conv2d(f32[2,{a},8,{b}], const.f32[{c},{a},3,3], stride={s}, padding=1)",
    "conv2d_transpose(f32[2,{a},5,{b}], const.f32[{a},{c},3,3], stride={s})",
    "max_pool2d(f32[{n},{a},7,{b}], 3, stride={s}, padding=1)",
    "softmax(f32[{n},{a},{b}])",
    "matmul(softmax(matmul(f32[{a},{b}], f32[{b},{c}])), f32[{c},{b}])",
    "layer_norm(f32[{n},{a}], const.f32[{a}], const.f32[{a}])",
    "sum(f32[{a},{b},{c}], axis=1)",
    "transpose(f32[{a},{b}]) + f32[{b},{a}]",
)
NEIGHBOURS = ("{}", "relu({})", "transpose({} * 2)")
SIZES = (1, 2, 3, 5, 7, 13, 16, 17, 32, 37)


def member(family, neighbour, rng):
    sizes = {name: rng.choice(SIZES) for name in "abc"}
    spec = family.format(n=rng.choice((0, *SIZES)), s=rng.choice((1, 2, 3)), **sizes)
    return Workload.parse(neighbour.format(spec))


def check_seed(seed):
    """Runs every candidate, not just the winner, and returns how many were borrowed."""
    rng = random.Random(seed)
    family, neighbour = FAMILIES[seed % len(FAMILIES)], rng.choice(NEIGHBOURS)
    stored = member(family, neighbour, rng)
    asked = member(family, rng.choice((neighbour, neighbour, *NEIGHBOURS)), rng)
    with Registry(":memory:") as db, dispatch(db):
        db.commit(rng.choice((sample, random_steps))(stored, rng.choice(TARGETS), rng), seconds=1)
        answer = resolve(asked, rng.choice(TARGETS))
    assert asked.name in answer.explain()
    assert all(0 < candidate.cost < math.inf for candidate in answer.candidates)
    borrowed = [candidate.schedule for candidate in answer.candidates if candidate.record]
    inputs = sample_inputs(asked, seed)
    for schedule in borrowed or [answer.schedule]:
        actual = run_guarded(schedule, inputs, rng)
        fault = mismatch(actual, evaluate(asked, inputs), schedule.tolerance)
        assert fault is None, f"{stored.name} -> {asked.name}\n{schedule}"
    return len(borrowed)


@pytest.mark.filterwarnings("error::registry.store.DamagedRecordWarning")
@pytest.mark.parametrize("family", range(len(FAMILIES)))
@pytest.mark.sampled
def test_shared_schedules_match_the_reference(family):
    borrowed = sum(check_seed(family + len(FAMILIES) * turn) for turn in range(5))
    assert borrowed > 0
