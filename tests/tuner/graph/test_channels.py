"""Statistics of channels, against those of all rows at once."""

import numpy as np
import pytest

from tuner.graph.channels import RANK, Observer


def observed(samples, **options):
    observer = Observer(**options)
    for rows in samples:
        observer.add(rows)
    return observer


@pytest.mark.parametrize("samples", [1, 7, 300])
def test_statistics_are_those_of_all_rows(samples):
    random = np.random.default_rng(0)
    rows = random.normal(size=(900, 4)) @ random.normal(size=(4, 200))
    rows += 0.1 * random.normal(size=rows.shape) + np.linspace(1000, 1005, 900)[:, None]
    rows = (rows * random.lognormal(size=200)).astype(np.float32)
    found = observed(np.array_split(rows, samples)).channels(directions=True)
    np.testing.assert_allclose(found.mean, rows.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(found.deviation, rows.std(0, np.float64), rtol=1e-6)
    assert (found.directions.shape, found.directions.dtype) == ((RANK, 200), np.float32)
    even = found.directions / found.deviation
    np.testing.assert_allclose(even.T @ even, np.corrcoef(rows.T), atol=0.02)


def test_rows_that_are_not_finite_are_left_out():
    rows = np.float32([[1, 5], [np.nan, 0], [3, 5], [0, -np.inf]])
    found = observed([rows[1:2], rows[:0], rows]).channels(directions=True)
    assert (found.mean.tolist(), found.deviation.tolist()) == ([2, 5], [1, 0])
    np.testing.assert_allclose(found.directions.T @ found.directions, [[1, 0], [0, 0]], atol=1e-6)


def test_directions_are_given_only_on_request():
    samples = [np.eye(3, dtype=np.float32)]
    assert observed(samples).channels(directions=False).directions is None
    assert observed(samples, sketching=False).channels(directions=True).directions is None
