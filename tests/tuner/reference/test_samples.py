"""Sample inputs let right kernels through and catch wrong ones."""

import numpy as np
import pytest

from registry.errors import TuningError
from registry.workload import Workload, te
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs


def test_samples_fit_the_inputs_and_follow_the_seed():
    workload = Workload.parse("f32[9,7] + f64[7] + u8[9,1] + i64[()] + bool[7], f32[0] + f32[()]")
    first, again, other = (sample_inputs(workload, seed) for seed in (1, 1, -2))
    assert [(a.shape, a.dtype.name) for a in first] == [(t.shape, t.dtype) for t in workload.inputs]
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first[0], other[0])
    assert first[0].min() < 0 < first[0].max()


@pytest.mark.parametrize("spec", ["sum(f32[2048,2048])", "matmul(f32[4194304], f32[4194304])"])
def test_a_long_float32_sum_passes_in_sequence_and_fails_without_a_tile(spec):
    workload = Workload.parse(spec)
    inputs = sample_inputs(workload, 0)
    expected = evaluate(workload, inputs)
    terms = np.prod(inputs, axis=0).ravel()
    total = np.cumsum(terms, dtype=np.float32)[-1]
    assert mismatch(total, expected, tolerance=0) is None
    tiles = terms.reshape(-1, 64)[:100].sum(axis=1)
    assert sum(mismatch(total - tile, expected) is not None for tile in tiles) >= 85


@pytest.mark.parametrize(
    "spec",
    [
        "sqrt(f32[500])",
        "sqrt(f64[500] * i32[500])",
        "f32[500] / i8[500]",
        "exp(sum(f32[8,30000], 1) * 4)",
        "f32[900,2] / sum(f32[900,2], 1, True)",
    ],
)
def test_results_are_finite_and_varied(spec):
    workload = Workload.parse(spec)
    (result,) = evaluate(workload, sample_inputs(workload))
    assert np.isfinite(result.astype(workload.outputs[0].dtype)).all()
    assert len(np.unique(result)) >= 8


def test_indices_cover_their_range_from_both_ends():
    _, indices = sample_inputs(Workload.parse("take(f32[5,2], i64[200], 0)"))
    assert set(indices.tolist()) == set(range(-5, 5))


def test_computed_indices_stay_in_range():
    workload = Workload.parse("take(f32[100], i32[200] * 3 + 1)")
    _, indices = sample_inputs(workload)
    assert -100 <= indices.min() * 3 + 1 < indices.max() * 3 + 1 < 100


def test_indices_that_cannot_be_guessed_ask_for_samples():
    table, rows = te.placeholder((4,)), te.placeholder((4,), "int32")
    workload = Workload([table, rows], [te.compute((4,), lambda i: table[rows[i] - 1000])])
    with pytest.raises(TuningError, match="supply sample inputs"):
        sample_inputs(workload)
