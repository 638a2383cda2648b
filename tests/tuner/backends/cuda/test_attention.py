"""Attention in one launch, on the emulator."""

import contextlib
import random

import numpy as np
import pytest

from registry import Workload
from registry.rules import default_schedule, derive, sample
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.backends.cuda.proof import TARGET, emulate, prove, require_compilers
from tuner.backends.cuda.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs


@pytest.fixture(autouse=True)
def _compilers():
    require_compilers()


def check(seed):
    rng = random.Random(seed)
    heads, groups, dtype = (
        rng.choice([1, 2]),
        rng.choice([1, 3]),
        rng.choice(["f32", "f32", "f64", "f16"]),
    )
    queries, keys = rng.choice([1, 2, 5, 19, 70]), rng.choice([3, 33, 70, 150])
    inner, columns = rng.choice([5, 16, 24]), rng.choice([7, 32, 64])
    extra = rng.choice(["", ", causal=True", f", bool[{queries},{keys}]", f", {dtype}[{keys}]"])
    parts = (
        f"{heads * groups},{queries},{inner}",
        f"{heads},{keys},{inner}",
        f"{heads},{keys},{columns}",
    )
    workload = Workload.parse(f"attention({', '.join(f'{dtype}[{x}]' for x in parts)}{extra})")
    target = rng.choice([TARGET, TARGET, "cuda -arch=sm_75"])
    chosen = sample(workload, target, rng).decisions
    schedule = derive(workload, target, {k: v for k, v in chosen.items() if "one_pass" not in k})
    prove(schedule, seed)
    return "in one pass" in str(schedule)


def test_random_attention_matches_the_reference():
    assert sum(map(check, range(16))) >= 12


def test_it_stores_no_scores():
    spec = "attention(f32[8,512,64], f32[8,512,64], f32[8,512,64], causal=True)"
    run = generate(default_schedule(Workload.parse(spec), TARGET)).run
    assert (len(run.launches), run.scratch) == (1, ())


def test_hidden_rows_and_nan_are_as_in_the_reference():
    workload = Workload.parse("attention(f32[1,9,8], f32[1,70,8], f32[1,70,8], f32[9,70])")
    inputs = sample_inputs(workload)
    q, _, _, mask = inputs
    mask[2], mask[3, :66], mask[4, 1], q[0, 5, 0] = -np.inf, -np.inf, 3e38, np.nan
    program = generate(default_schedule(workload, TARGET))
    named = {tensor.name: array for tensor, array in zip(workload.inputs, inputs, strict=True)}
    with contextlib.closing(Library(program.source)) as library:
        assert mismatch(emulate(program, library, named), evaluate(workload, inputs)) is None
