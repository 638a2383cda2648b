"""A session gives what feeding outputs back by hand gives, with caches that grow in place."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from registry.errors import ArgumentError
from tests.tuner.graph.decoders import by_hand, decoder, parsed, tokens


@pytest.fixture(scope="module")
def run():
    return tuner.compile(tuner.load_onnx(decoder()))


def assert_follows(session, peer, calls):
    for inputs in calls:
        got, expected = session(inputs), peer(inputs)
        assert got.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_outgrows_its_room_and_starts_again(run, batch):
    session = run.session()
    for lengths in ([5, 1, 1, 120, 1, 1, 0, 1, 90, 200, 1], [1, 2]):
        assert_follows(session, by_hand(decoder(), batch), tokens(batch, lengths))
        session.reset()


def test_a_step_does_not_copy_the_past(run):
    session = run.session()
    session(tokens(1, [9])[0])
    cache = session._cache
    session(tokens(1, [1])[0])
    assert session._cache is cache
    assert cache.shapes == {f"past_key_values.{part}": (1, 2, 10, 16) for part in ("key", "value")}
    appends = [growth.append for growth in run._executor.blueprint.growths]
    assert [len(call.places) for call in appends] == [2, 2]  # What is new, and where it goes.


def test_a_failed_call_changes_nothing(run):
    session, peer = run.session(), by_hand(decoder(), 1)
    assert_follows(session, peer, tokens(1, [4]))
    for bad, words in [
        ({"ids": np.array([[1, 999]])}, "out of range"),
        ({"ids": np.full((1, 400), 999)}, "out of range"),
        (tokens(2, [1])[0], r"must have shape.*reset\(\)"),
        ({"ids": np.array([[1]]), "past_key_values.key": np.zeros(1)}, r"session takes \(ids"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            session(bad)
    assert_follows(session, peer, tokens(1, [1, 3]))


def test_sessions_of_one_model_run_side_by_side(run):
    def follow(length):
        assert_follows(run.session(), by_hand(decoder(), 1), tokens(1, [length] + [1] * 20))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(follow, range(1, 9)))


def test_part_of_the_cache_may_stay_with_the_caller(run):
    session, whole = run.session({"past_key_values.key": "present.key"}), run.session()
    values = np.zeros((1, 2, 0, 16), np.float32)
    for inputs in tokens(1, [3, 1, 2]):
        got = session({**inputs, "past_key_values.value": values})
        values = got.pop("present.value")
        np.testing.assert_allclose(got["logits"], whole(inputs)["logits"], rtol=1e-5, atol=1e-6)


GROWING = {
    "reshaped": (1, "p = Concat<axis=1>(s, x)\n r = Reshape(p, flat)\n y = Softmax(r)"),
    "reshaped across rows": (0, "p = Concat<axis=1>(s, x)\n r = Reshape(p, one)\n y = Softmax(r)"),
    "past read too": (1, "p = Concat<axis=1>(s, x)\n y = ReduceSum(s)"),
    "computed": (1, "e = Tanh(x)\n p = Concat<axis=1>(s, e, x, e)\n y = Softmax<axis=1>(p)"),
    "in front": (0, "p = Concat<axis=1>(x, s)\n y = Softmax<axis=1>(p)"),
    "changed": (0, "c = Concat<axis=1>(s, x)\n p = Add(c, c)\n y = Relu(p)"),
    "a window": (0, "c = Concat<axis=1>(s, x)\n p = Slice(c, last, far, second)\n y = Relu(c)"),
}


@pytest.mark.parametrize("case", GROWING)
@pytest.mark.sampled
def test_only_what_merely_grows_stays_in_place(case):
    growths, body = GROWING[case]
    model = parsed(f"""net (float[2, n, 3] x, float[2, t, 3] s) => (p, y)
        <int64[2] flat = {{2, -1}}, int64[1] one = {{-1}}, int64[1] last = {{-4}},
         int64[1] far = {{9223372036854775807}}, int64[1] second = {{1}}> {{ {body} }}""")
    session = tuner.compile(tuner.load_onnx(model)).session({"s": "p"})
    assert len(session._growths) == growths
    rng = np.random.default_rng(0)
    calls = [{"x": rng.random((2, n, 3), np.float32)} for n in (2, 1, 150, 1)]
    start = {"s": np.zeros((2, 0, 3), np.float32)}
    assert_follows(session, by_hand(model, state=start, pairs={"s": "p"}), calls)


def test_a_state_of_fixed_size_starts_as_zeros():
    text = "net (float[b, 2] x, float[b, 2] h) => (y, next) { next = Add(x, h)\n y = Neg(next) }"
    session, x = (
        tuner.compile(tuner.load_onnx(parsed(text))).session({"h": "next"}),
        np.ones((3, 2), "f"),
    )
    out = np.empty((3, 2), np.float32)
    assert [session({"x": x}, out={"y": out})["y"][0, 0] for _ in range(3)] == [-1, -2, -3]
    session.reset()
    assert session({"x": x[:1]})["y"].tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (None, "say which output feeds which input"),
        (["h"], "not as a list"),
        ({"g": "next"}, "no input 'g': there are x, h"),
        ({"h": "g"}, "no output 'g'"),
        ({"h": "y"}, r"output 'y' is f32\[1,1\], so it cannot feed"),
    ],
)
def test_pairs_that_make_no_sense_are_refused(state, words):
    text = "net (float[b, 2] x, float[b, 2] h) => (y, next) { next = Add(x, h)\n y = ReduceSum(x) }"
    with pytest.raises(ArgumentError, match=words):
        tuner.compile(tuner.load_onnx(parsed(text))).session(state)


def test_outputs_go_where_the_caller_says(run):
    inputs = tokens(2, [3])[0] | dict.fromkeys(
        run.model.inputs.keys() - {"ids"}, np.ones((2, 2, 4, 16), "f")
    )
    expected = run(inputs)
    plain, strided = np.empty((2, 3, 50), "f"), np.empty((2, 2, 7, 32), "f")[..., ::2]
    got = run(inputs, out={"logits": plain, "present.key": strided})
    assert (got["logits"] is plain, got["present.key"] is strided) == (True, True)
    assert list(got) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array)

    frozen = np.broadcast_to(plain, plain.shape)
    inputs["past_key_values.key"] = (
        (shared := np.ones((2, 2, 7, 16), "f")).ravel()[:256].reshape(2, 2, 4, 16)
    )
    for out, words in [
        (plain, "takes a dict"),
        ({"logit": plain}, "no output 'logit'"),
        ({"logits": plain[:1]}, r"must have shape \(2, 3, 50\)"),
        ({"logits": plain.astype("d")}, "must have dtype float32"),
        ({"logits": frozen}, "read-only"),
        ({"present.key": strided, "present.value": strided}, "overlaps output"),
        ({"present.key": shared}, "overlaps input"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            run(inputs, out=out)


def test_any_output_may_take_the_array_of_an_input():
    text = "net (float[3, 3] h) => (next, y) { next = Transpose(h)\n y = MatMul(next, h) }"
    run, h = tuner.compile(tuner.load_onnx(parsed(text))), np.arange(9, dtype="f").reshape(3, 3)
    for _ in range(3):  # Only the first call of a kind is sure to go through Python.
        before = h.copy()
        got = run({"h": h}, out={"next": h})
        assert got["next"] is h
        assert (h.tolist(), got["y"].tolist()) == (before.T.tolist(), (before.T @ before).tolist())
