"""Rows of different lengths, and caches of fixed length, each against every row on its own."""

import numpy as np
import pytest

import tuner
from registry.errors import ArgumentError
from tests.tuner.graph.decoders import by_hand, onnx, parsed
from tuner.serving.rows import move_rows

_RNG = np.random.default_rng(0)
_WEIGHTS = {
    name: _RNG.standard_normal(shape, "f") / 2
    for name, shape in {
        "table": (50, 32),
        "places": (64, 32),
        "cos": (64, 8),
        "sin": (64, 8),
    }.items()
}
_CACHE = 'float[b, 2, t, 16] "past_key_values.key", float[b, 2, t, 16] "past_key_values.value"'
_RESULTS = '(y, "present.key", "present.value")'
_HEADS = (
    "x = Gather(table, input_ids)\n r = Reshape(x, heads)\n h = Transpose<perm = [0, 2, 1, 3]>(r)"
)

# It has its mask and its positions as transformers does.
MASKED = f"""net (int64[b, n] input_ids, int64[b, all] attention_mask, int64[b, n] position_ids,
        {_CACHE}) => {_RESULTS} <int64[2] middle = {{1, 2}}> {{
    words = Gather(table, input_ids)
    where = Gather(places, position_ids)
    x = Add(words, where)
    shown = Cast<to = 9>(attention_mask)
    mask = Unsqueeze(shown, middle)
    y, "present.key", "present.value" = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(
        x, x, x, mask, "past_key_values.key", "past_key_values.value")
}}"""
# It only counts its mask, as ONNX Runtime's model builder has it.
COUNTED = f"""net (int64[b, n] input_ids, int64[b, all] attention_mask, {_CACHE}) => {_RESULTS}
        <int64[1] one = {{1}}> {{
    x = Gather(table, input_ids)
    counts = ReduceSum<keepdims = 0>(attention_mask, one)
    wide_lasts = Sub(counts, one)
    lasts = Cast<to = 6>(wide_lasts)
    width = Shape<start = 1>(attention_mask)
    total = Cast<to = 6>(width)
    y, "present.key", "present.value" = com.microsoft.GroupQueryAttention<
        num_heads = 2, kv_num_heads = 2, do_rotary = 1>(
        x, x, x, "past_key_values.key", "past_key_values.value", lasts, total, cos, sin)
}}"""
FIXED = f"""net (int64[b, n] input_ids, int64[b] starts, int64[b] ends, {_CACHE}) => {_RESULTS}
        <int64[4] heads = {{0, 0, 2, 16}}> {{
    {_HEADS}
    "present.key" = TensorScatter("past_key_values.key", h, starts)
    "present.value" = TensorScatter("past_key_values.value", h, starts)
    y = Attention<is_causal = 1>(h, "present.key", "present.value", , , , ends)
}}"""
ORDERS = [[0, 1, 2], [2, 0, 0], [1, 1, 0], [1, 2, 0, 0], [3, 1], [1, 0]]


def model_of(text):
    model = parsed(text, **_WEIGHTS)
    model.opset_import[0].version = 24
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def alone(text, tokens):
    """The last position's result for one row, in one call without padding."""
    count = len(tokens)
    given = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, count), int),
        "position_ids": np.arange(count)[None],
        "starts": np.array([0]),
        "ends": np.array([count]),
    }
    model = model_of(text.replace("x, x, x, mask", "x, x, x, "))  # It wants a row for each query.
    empty = np.zeros((1, 2, count * (text is FIXED), 16), "f")
    peer = by_hand(model, state={f"past_key_values.{x}": empty for x in ("key", "value")})
    y = peer({x.name: given[x.name] for x in model.graph.input if x.name in given})["y"]
    return y[0, ..., -1, :]


def steps():
    """Each new order, the next tokens, and all tokens of each row."""
    rows = [[5, 6, 7, 8], [9], [3, 4]]
    for n, order in enumerate(ORDERS):
        rows = [[*rows[old], 10 + 5 * n + new] for new, old in enumerate(order)]
        yield order, np.array([row[-1:] for row in rows]), rows


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (MASKED, [[5, 6, 7, 8], [0, 0, 0, 9], [3, 4, 0, 0]]),
        (COUNTED, [[5, 6, 7, 8], [9, 0, 0, 0], [3, 4, 0, 0]]),
    ],
    ids=["masked", "counted"],
)
def test_a_session_keeps_the_mask_and_the_positions(text, ids):
    assert_keeps_count(tuner.compile(tuner.load_onnx(model_of(text))).session(), text, ids)


def assert_keeps_count(session, text, ids):
    session({"input_ids": np.array(ids), "attention_mask": np.sign(ids)})
    assert len(session._growths) == 2
    for order, new, rows in steps():
        session.reorder(order)
        got = session({"input_ids": new})["y"][:, -1]
        np.testing.assert_allclose(got, [alone(text, row) for row in rows], atol=1e-5)


def test_a_cache_of_fixed_length_is_written_in_place(tmp_path):
    tuner.compile(tuner.load_onnx(model_of(FIXED))).save(tmp_path / "saved")
    run = tuner.load(tmp_path / "saved")
    assert run.overwrites == {f"present.{x}": f"past_key_values.{x}" for x in ("key", "value")}
    session, ids = run.session(dims={"t": 12}), np.array([[5, 6, 7, 8], [9, 0, 0, 0], [3, 4, 0, 0]])
    session({"input_ids": ids, "starts": np.zeros(3, int), "ends": np.full(3, 4)})
    for n, (order, new, rows) in enumerate(steps()):
        session.reorder(order, length=4 + n)
        keys, ends = session._arrays["past_key_values.key"], np.array([len(row) for row in rows])
        got = session({"input_ids": new, "starts": ends - 1, "ends": ends})["y"][:, :, -1]
        np.testing.assert_allclose(got, [alone(FIXED, row) for row in rows], atol=1e-5)
        assert session._arrays["past_key_values.key"] is keys
    with pytest.raises(ArgumentError, match="no dimension 'length'"):
        run.session(dims={"length": 12})


@pytest.mark.parametrize(
    ("body", "is_in_place"),
    [
        ('a = ScatterND(s, at, x)\n p = ScatterND<reduction = "add">(a, at, x)\n y = Neg(p)', True),
        ("a = ScatterND(s, at, x)\n p = ScatterND(a, at, x)\n y = Sub(p, s)", False),
        ("a = Neg(s)\n p = ScatterND(a, at, x)\n y = Sub(p, a)", False),
    ],
)
def test_only_what_is_not_read_again_is_overwritten(body, is_in_place):
    model = parsed(f"net (float[4, 3] s, int64[1, 1] at, float[1, 3] x) => (p, y) {{ {body} }}")
    run = tuner.compile(tuner.load_onnx(model))
    assert bool(run.overwrites) == is_in_place
    state, rest = _RNG.random((4, 3), "f"), {"at": np.array([[2]]), "x": _RNG.random((1, 3), "f")}
    peer = by_hand(model, state={"s": state.copy()}, pairs={"s": "p"})
    for _ in range(3):
        got = run({"s": state, **rest}, out={"p": state})
        np.testing.assert_allclose(got["y"], peer(rest)["y"])


def test_a_recurrent_state_has_its_rows_second():
    text = (
        "net (float[1, b, 2] x, float[1, b, 2] h) => (y, next) { next = Add(x, h)\n y = Neg(next) }"
    )
    session = tuner.compile(tuner.load_onnx(parsed(text))).session({"h": "next"})
    session({"x": np.float32([[[1, 2], [3, 4]]])})
    session.reorder([1, 0, 1])
    assert session({"x": np.zeros((1, 3, 2), "f")})["y"].tolist() == [
        [[-3, -4], [-1, -2], [-3, -4]]
    ]


def test_rows_move_as_take_moves_them():
    for _ in range(200):
        rows = np.arange(6.0)[:, None]
        order = _RNG.integers(0, 6, _RNG.integers(1, 7)).tolist()
        move_rows(order, lambda row, _, rows=rows: rows[row])
        assert rows[: len(order), 0].tolist() == order
