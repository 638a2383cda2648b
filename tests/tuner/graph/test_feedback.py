"""Weights in four bits: how close their products come, and that they are made just once."""

import numpy as np
import pytest

from registry.errors import ModelError
from tuner.graph.channels import Channels, Observer
from tuner.graph.data import as_array, as_view
from tuner.graph.operators.narrow import blocked, feedback
from tuner.reference.compare import relative_error

DEPTH = 300  # The last block is not full.
W = np.random.default_rng(0).normal(size=(DEPTH, 40)).astype(np.float32)


def restored(w, channels=None):
    blocks = blocked.of_matrix(as_view(w), 32, channels)
    codes, scales = blocked.unpacked(as_array(blocks.codes), 4), as_array(blocks.scales)
    values = (codes.astype(np.float32) - 8) * scales.astype(np.float32)[..., None]
    return values.reshape(len(values), -1)[:, :DEPTH].T


def inputs(kind):
    random = np.random.default_rng(1)
    rows = random.normal(size=(1000, DEPTH))
    if kind == "outliers":
        rows[:, ::32] *= 30
    elif kind == "a mean":
        rows += 3 * random.normal(size=DEPTH)
    else:
        rows += random.normal(size=(1000, 8)) @ random.normal(size=(8, DEPTH))
    return rows.astype(np.float32)


def statistics(rows):
    observer = Observer()
    observer.add(rows)
    return observer.channels(directions=True)


@pytest.mark.parametrize("kind", ["outliers", "a mean", "directions"])
def test_statistics_cut_the_error_on_other_inputs(kind):
    seen, unseen = np.split(inputs(kind), 2)
    plain, fitted = (
        relative_error(unseen @ restored(W, x), unseen @ W) for x in (None, statistics(seen))
    )
    assert fitted < 0.7 * plain


def test_without_statistics_it_beats_scaling_by_the_largest_weight():
    blocks = W[:288].reshape(-1, 32, 40)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    plain = (np.rint(blocks / scales).clip(-8, 7) * scales).reshape(288, 40)
    assert relative_error(restored(W)[:288], W[:288]) < 0.97 * relative_error(plain, W[:288])


@pytest.mark.parametrize("factor", [0, 2.0**-100, 2.0**100])
def test_the_size_of_weights_and_of_inputs_does_not_matter(factor):
    rows = inputs("directions")
    found, far = statistics(rows), np.float32(factor or 1)
    scaled = Channels(found.mean * far, found.deviation * far, found.directions * far)
    np.testing.assert_array_equal(restored(W * factor, scaled), restored(W, found) * factor)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_statistics_that_say_nothing_are_not_used(value):
    same = np.full(DEPTH, value, np.float32)
    np.testing.assert_array_equal(restored(W, Channels(same, same)), restored(W))


def test_a_channel_that_samples_left_idle_keeps_its_weights():
    rows = inputs("directions")
    rows[:, 10:200] = 0
    assert relative_error(restored(W, statistics(rows))[10:200], W[10:200]) < 0.15


def test_feedback_keeps_what_is_not_finite_in_its_column():
    w, found = W.copy(), statistics(inputs("directions"))
    w[3, 1], w[299, 2] = np.nan, -np.inf
    got = restored(w, found)
    assert np.flatnonzero(~np.isfinite(got).all(0)).tolist() == [1, 2]
    np.testing.assert_array_equal(got[:, 3:], restored(W, found)[:, 3:])


def test_many_columns_are_rounded_as_few_are():
    np.testing.assert_allclose(restored(np.tile(W, 60))[:, -40:], restored(W), atol=0.03)


def test_statistics_of_another_layer_are_refused():
    with pytest.raises(ModelError, match=r"reads 300 channels, but has statistics of \[7\]"):
        restored(W, statistics(np.eye(7, dtype=np.float32)))


@pytest.mark.parametrize("names", [("codes", "scales"), ("scales", "scales", "codes")])
def test_one_rounding_gives_four_and_a_half_bits_a_weight(names, monkeypatch):
    calls, rounded, w = [], feedback.rounded, W[:288]
    monkeypatch.setattr(feedback, "rounded", lambda *given: calls.append(1) or rounded(*given))
    blocks = blocked.of_matrix(as_view(w.T.copy()).transpose([1, 0]), 32)
    assert not calls
    parts = {name: as_array(getattr(blocks, name)) for name in names}
    assert len(calls) == 1 and 8 * sum(x.nbytes for x in parts.values()) == 4.5 * w.size
    straight = blocked.of_matrix(as_view(w), 32)
    for name, part in parts.items():
        np.testing.assert_array_equal(part, as_array(getattr(straight, name)))
        np.testing.assert_array_equal(part, as_array(getattr(blocks, name)))
