"""Optimum's decoders, merged or as a pair, against ONNX Runtime with its cache fed by hand."""

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from registry.errors import ArgumentError, ModelError
from tests.tuner.graph.decoders import by_hand, merged_decoder, unmerged_decoder
from tuner.build.loading import RebuildWarning
from tuner.cli import main
from tuner.graph.phases import PhasedModel
from tuner.serving import image

ORDERS = [
    [0, 0, 0, 1, 1, 1, 2, 2, 2],  # Beams of each source
    [1, 0, 0, 5, 3, 4, 6, 7, 8],
    [2, 2, 1, 3, 3, 3, 8, 7, 6],
    [0, 1, 2, 7, 6, 6],  # A source is finished.
    [3, 0, 1, 2, 5],  # No beams are left to speak of.
    [4, 3, 2, 1, 0, 0, 0, 4, 4, 1, 1],
    [9],
]


@pytest.fixture(scope="module")
def run():
    return tuner.compile(tuner.load_onnx(merged_decoder()))


def prompt(rows=3):
    rng = np.random.default_rng(0)
    return {
        "input_ids": rng.integers(0, 50, (rows, 2)),
        "encoder_hidden_states": rng.standard_normal((rows, 7, 32), "f"),
        "encoder_attention_mask": (np.arange(7) < np.array([7, 3, 5])[:rows, None]).astype(int),
    }


def calls(model, orders=ORDERS):
    """For each step: the new order of the rows, all inputs of the file, and its outputs."""
    peer, rng = by_hand(model, pairs={}), np.random.default_rng(1)
    pasts = [x.name for x in model.graph.input if x.name.startswith("past")]
    feeds = prompt() | {name: np.zeros((3, 2, 0, 16), "f") for name in pasts}
    for order in [None, *orders]:
        if order:
            feeds = {name: x[order] for name, x in feeds.items()}
            feeds["input_ids"] = rng.integers(0, 50, (len(order), 1 + (len(order) == 6)))
        given = feeds | {"use_cache_branch": np.array([bool(order)])}
        yield order, given, (results := peer(given))
        made = {name: results[name.replace("past_key_values", "present")] for name in pasts}
        feeds = feeds | {name: x for name, x in made.items() if x.size}


def assert_follows(session, model):
    for order, feeds, expected in calls(model):
        if order:
            session.reorder(order)
        got = session({"input_ids": feeds["input_ids"]} if order else prompt())
        assert list(got) == ["logits"]
        np.testing.assert_allclose(got["logits"], expected["logits"], rtol=1e-4, atol=1e-4)


def test_a_session_follows_beams_and_starts_again(run):
    session = run.session()
    for _ in range(2):
        assert_follows(session, merged_decoder())
        session.reset()


def test_the_file_can_be_called_as_it_is(run):
    for _, feeds, expected in calls(merged_decoder(), ORDERS[:2]):
        got = run(feeds)
        assert list(got) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-4, strict=True)
    feeds["use_cache_branch"] = np.array([1])
    with pytest.raises(ArgumentError, match="'use_cache_branch' must be one bool"):
        run(feeds)


def test_only_the_last_logits_are_computed():
    model = tuner.load_onnx(merged_decoder(), last_logits=True)
    products = (x for layer in model.first.layers for x in layer.workload.stages if x.reducer)
    assert [x.shape[1] for x in products if x.shape[-1] == 50] == [1]
    run = tuner.compile(model)
    for _, feeds, expected in calls(merged_decoder(), ORDERS[:4]):
        last = expected["logits"][:, -1:]
        np.testing.assert_allclose(run(feeds)["logits"], last, rtol=1e-4, atol=1e-4, strict=True)
    assert run.session()(prompt())["logits"].shape == (3, 1, 50)
    with pytest.raises(ArgumentError, match="last_logits needs an output 'logits': there are pres"):
        tuner.load_onnx(merged_decoder(), outputs=["present.decoder.key"], last_logits=True)


def test_beams_share_the_keys_of_their_source(run):
    session, name = run.session(), "past_key_values.encoder.key"
    session(prompt())
    keys = session._arrays[name]
    for order in ORDERS[:4]:
        session.reorder(order)
        session({"input_ids": np.ones((len(order), 1), int)})
        assert session._arrays[name].ctypes.data == keys.ctypes.data
        assert len(session._arrays[name]) == len(order) // 3


def test_a_row_that_is_dropped_leaves_no_trace(run):
    results = []
    for fill in (1.0, np.nan):
        session, first = run.session(), prompt()
        first["encoder_hidden_states"][0] = fill
        session(first)
        for order in ([0, 1, 2], [1, 2, 0], [0, 1, 1]):
            session.reorder(order)
            logits = session({"input_ids": np.ones((3, 1), int)})["logits"]
        results.append(logits)
    np.testing.assert_array_equal(*results)


def test_keys_that_more_than_attention_reads_are_not_shared():
    extra = """total = ReduceSum<keepdims = 0>("past_key_values.encoder.key", middle)
        twice = Concat<axis = 1>(total, total)
        one_row = Constant<value = int64[1] {1}>()
        wide = Unsqueeze(twice, one_row)
        last = Add(z, wide)"""
    model = tuner.load_onnx(merged_decoder(extra))
    assert "beams" not in model.later.dims
    assert_follows(tuner.compile(model).session(), merged_decoder(extra))


def test_a_pair_of_files_is_one_model():
    first, later = unmerged_decoder()
    assert_follows(tuner.compile(tuner.load_onnx((first, later))).session(), merged_decoder())
    with pytest.raises(ModelError, match="only the second has inputs"):
        tuner.load_onnx((later, first))


def test_both_phases_share_their_weights_also_when_saved(run, tmp_path, monkeypatch):
    run.save(tmp_path / "model.tunebook")
    loaded = tuner.load(tmp_path / "model.tunebook")
    for each in (run, loaded):
        first, later = (
            {x.ctypes.data for x in phase.phase.executor.held.values()}
            for phase in (each.first, each.later)
        )
        assert len(later & first) > len(later) / 2  # A layer that differs may want its own layout.
    assert isinstance(loaded.model, PhasedModel)
    assert_follows(loaded.session(), merged_decoder())
    monkeypatch.setattr(image, "VERSION", 0)
    with pytest.warns(RebuildWarning):
        assert_follows(tuner.load(tmp_path / "model.tunebook").session(), merged_decoder())


def test_mistakes_are_explained_and_change_nothing(run):
    session = run.session()
    with pytest.raises(ArgumentError, match="before its first call"):
        session.reorder([0])
    with pytest.raises(ArgumentError, match="'encoder_hidden_states' is missing"):
        session({"input_ids": prompt()["input_ids"]})
    with pytest.raises(ArgumentError, match="no input 'use_cache_branch'"):
        session(prompt() | {"use_cache_branch": np.array([False])})
    steps = calls(merged_decoder(), [[2, 0]])
    session(prompt())
    for rows, words in [
        ([3], "no row 3"),
        ([-1], "no row -1"),
        ([], "at least one"),
        ("a", "list"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            session.reorder(rows)
    order, feeds, expected = list(steps)[-1]
    session.reorder(order)
    with pytest.raises(ArgumentError, match="must have shape"):
        session({"input_ids": np.ones((3, 1), int)})
    got = session({name: feeds[name] for name in prompt()})  # They may be given again.
    np.testing.assert_allclose(got["logits"], expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["dims", "samples", "command"])
def test_both_phases_are_tuned(way, tmp_path):
    model, path = tuner.load_onnx(merged_decoder()), tmp_path / "decoder.onnx"
    with Registry(tmp_path / "all.db") as db:
        if way == "dims":
            tuner.tune(model, db, trials=1, dims={"b": 6, "n": 1, "s": 7, "t": 2, "beams": 3})
        elif way == "samples":
            tuner.tune(
                model, db, trials=1, samples=[x for _, x, _ in calls(merged_decoder(), ORDERS[:1])]
            )
        else:
            path.write_bytes(merged_decoder().SerializeToString())
            dims = [f"--dim={x}" for x in ("b=3,6", "n=1", "s=7", "t=2", "beams=3")]
            db_option = f"--db={tmp_path / 'all.db'}"
            assert main(["tune", str(path), db_option, "--trials=1", *dims]) == 0
        with dispatch(db) as block:
            run = tuner.compile(model)
    assert {x.kind for x in block.resolutions} <= {"exact", "shared"}
    assert_follows(run.session(), merged_decoder())


def test_a_sample_is_what_the_file_would_get(run):
    session = run.session()
    for order, feeds, _ in calls(merged_decoder(), ORDERS[:2]):
        if order:
            session.reorder(order)
        sample = session.sample(given := {"input_ids": feeds["input_ids"]} if order else prompt())
        assert len(sample) == (6 if order else 3)
        for name, array in sample.items():
            np.testing.assert_allclose(array, feeds[name], atol=1e-4, strict=True)
        np.testing.assert_allclose(run(sample)["logits"], session(given)["logits"], atol=1e-4)


@pytest.mark.slow
def test_each_phase_gets_a_plan_of_its_own(run, tmp_path):
    model, samples = tuner.load_onnx(merged_decoder(), max_error=0.01), []
    for rows in (1, 2, 3):
        session = run.session()
        for given in (prompt(rows), {"input_ids": np.ones((rows, 1), int)}):
            samples.append(session.sample(given))
            session(given)
    with Registry(tmp_path / "all.db") as db, dispatch(db):
        assert 0 < db.commit_plan(model, {"*": "int16"}, samples=samples).plan.error < 0.01
        planned = tuner.compile(model)
    assert [x.plan.kind for x in (planned.first, planned.later)] == ["manual"] * 2
