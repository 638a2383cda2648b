"""A reduction whose terms all hang on one condition is passed over when that is false."""

import random

import numpy as np

from registry import Schedule, Workload, te
from registry.rules import sample
from tests.tuner.random_cases import random_steps
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.lower import lower
from tuner.lower.ir import If, leaves
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs


def switched_sums():
    on, x, k = te.placeholder((), name="on"), te.placeholder((13, 37), name="x"), te.reduce_axis(37)
    sums = te.compute((13,), lambda i: te.sum(te.where(on[()] > 0, x[i, k], 0), k))
    return Workload([on, x], [te.compute((13,), lambda i: sums[i] + x[i, 0])])


def test_the_other_branch_reads_nothing():
    [branch], _ = lower(Schedule(switched_sums())).run.nests
    assert isinstance(branch, If)
    assert [store.value.value for store in leaves(branch.otherwise)] == [0]


def test_both_branches_are_right_under_any_schedule(long):
    workload = switched_sums()
    for seed in range(100 if long else 6):
        rng = random.Random(seed)
        schedule = rng.choice((sample, random_steps))(workload, rng.choice(TARGETS), rng)
        for on in (1, -1):
            inputs = [np.array(on, "f"), sample_inputs(workload)[1]]
            assert mismatch(run_guarded(schedule, inputs, rng), evaluate(workload, inputs)) is None
