"""A file is computed as it is written, or refused in words that are true."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tuner
from registry import TunebookError
from registry.errors import FallbackWarning, ModelError
from tests.tuner.frontends.onnx.networks import floats, save
from tests.tuner.frontends.onnx.test_contrib import HEADS, TURNS, f, grouped, one_node, q, x
from tuner.frontends.onnx.operators import CONVERTERS

NIBBLES = np.array([[1, -8, 7, 0]], ml_dtypes.int4)


@pytest.fixture
def file(tmp_path):
    def write(text, opset=21, **options):
        model = onnx.load(save(tmp_path / "m.onnx", f"net {text}", opset=opset, **options))
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    return write


def results(model, feeds, **options):
    return tuner.compile(tuner.load_onnx(model, **options))(feeds)


@pytest.mark.parametrize(("place", "words"), [(0, "opset 99, and"), (1, "99 of com.microsoft")])
def test_an_opset_from_the_future_is_refused(place, words, file):
    model = file("(float[4] x) => (y) { y = Relu (x) }")
    model.opset_import[place].version = 99
    with pytest.raises(ModelError, match=words):
        tuner.load_onnx(model, fallback=True)


@pytest.mark.parametrize(
    "body",
    [
        "a = Identity <odd = 1> (w)  y = MatMul (x, a)",
        "y = Div <odd = 1> (x, x)",
        "a = Cos (x)  b = Cos <odd = 1> (x)  y = Add (a, b)",
        "a = Shape (x)  y = Add <odd = 1> (a, a)",
        "a = Conv (x, k)  y = BatchNormalization <odd = 1> (a, one, one, one, one)",
        """a = MatMul (x, w)  b = MatMul <odd = 1> (x, w)
        c = Reshape (a, flat)  d = Reshape (b, flat)  y = Add (c, d)""",
    ],
)
def test_patterns_and_folding_swallow_no_attribute(body, file):
    weights = {"w": (4, 4), "k": (1, 1, 1), "one": np.ones(1, "float32"), "flat": [-1]}
    with pytest.raises(ModelError, match="its attribute 'odd' is not supported"):
        tuner.load_onnx(file(f"(float[1, 1, 4] x) => (y) {{ {body} }}", weights=weights))


def test_a_product_of_sizes_over_no_axes_is_not_folded(file):
    body = "a = Shape (x)  y = ReduceProd <noop_with_empty_axes = 1> (a)"
    found = results(file(f"(float[2, 3] x) => (y) {{ {body} }}"), {"x": f(2, 3)})
    assert found["y"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ((grouped(1, 4, *[None] * 9, x(np.int32([1, 1]))), HEADS, [0]), r"input 16 \('in16'\)"),
        ((grouped(1, 4), HEADS | {"sliding_window_cache": 1}, [0]), "sliding_window_cache=1"),
        ((grouped(1, 4), HEADS | {"local_window_size": 0}, [0]), "local_window_size=0"),
        ((grouped(1, 4), HEADS, [0, 3]), r"output 3 \('out3'\)"),
        ((grouped(1, 4, cache=q), HEADS, [0]), "a cache of uint8"),
    ],
)
def test_forms_of_grouped_attention_that_are_refused(case, words):
    with pytest.raises(ModelError, match=words):
        tuner.load_onnx(one_node("GroupQueryAttention", *case)[0])


def test_grouped_attention_normalises_heads_before_it_turns_them():
    """ONNX Runtime has these inputs only on GPUs, so it gets heads that are normalised already."""
    inputs, gains, options = grouped(3, 0, *TURNS), f(2, 16), HEADS | {"do_rotary": 1}
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.125}
    ours = one_node("GroupQueryAttention", [*inputs, *[None] * 5, *gains], options | epsilons, [0])
    for n, epsilon in enumerate(epsilons.values()):
        heads = inputs[n].reshape(2, 3, -1, 16)
        size = np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon)
        inputs[n] = (heads / size * gains[n]).reshape(2, 3, -1)
    model, feeds = one_node("GroupQueryAttention", inputs, options, [0, 1, 2])
    expected = onnxruntime.InferenceSession(model).run(None, feeds)[0]
    np.testing.assert_allclose(results(*ours)["out0"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["float", "bool"])
def test_a_short_mask_hides_the_keys_beyond_it(kind, file):
    model = file(
        f"""(float[1, 2, 3, 4] q, float[1, 2, n, 4] k, {kind}[3, m] mask) => (y) {{
        y = Attention (q, k, k, mask) }}""",
        opset=24,
    )
    run = tuner.compile(tuner.load_onnx(model))
    for width in (1, 3):
        mask = f(3, width) if kind == "float" else f(3, width) > -1
        feeds = {"q": f(1, 2, 3, 4), "k": f(1, 2, 5, 4), "mask": mask}
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
        np.testing.assert_allclose(run(feeds)["y"], expected, atol=1e-5)


def test_a_product_of_narrow_integers_wraps_in_their_type(file):
    model = file("""(int8[3, 9] a) => (y, z) {
        y = Einsum <equation = "ik,jk->ij"> (a, a)  z = Cast <to = 1> (y) }""")
    a = q(3, 9, dtype="int8")
    found = results(model, {"a": a})
    np.testing.assert_array_equal(found["y"], a @ a.T, strict=True)
    np.testing.assert_array_equal(found["z"], a @ a.T)


def test_embeddings_of_16_bits_keep_their_type():
    tables = [f(*shape).astype("float16") for shape in ((4, 8), (5, 8), (8,))]
    inputs = [x(np.int32([[1, 3]])), None, *tables[:2], None, tables[2], tables[2]]
    model = tuner.load_onnx(one_node("EmbedLayerNormalization", inputs, {}, [0, 1, 2])[0])
    assert [each.dtype for each in model.outputs.values()] == ["float16", "int32", "float16"]


def test_a_result_never_has_another_type_than_the_files(file):
    text = "(y, z) { a = CastLike (x, w)  y = Cast <to = 1> (a)  z = Transpose (w) }"
    model = file(f"(float[4] x) => {text}", weights={"w": NIBBLES})
    y, z = results(model, {"x": np.float32([1.5, -8, 9, 0])}).values()
    assert (y.tolist(), z.dtype, z.tolist()) == ([1, -8, -7, 0], NIBBLES.dtype, NIBBLES.T.tolist())
    with pytest.raises(ModelError, match="declares its output 'y' as float64"):
        tuner.load_onnx(file("(float[4] x) => (double[4] y) { y = Relu (x) }"))


@pytest.mark.parametrize(
    "best",
    [
        "top, place = TopK (a, one)",
        "top = ReduceMax (a, one)",
        "b = Neg (a)  c = ReduceMin (b, one)  top = Neg (c)",
    ],
)
def test_all_readers_of_a_16_bit_value_see_one_rounding(best, file):
    model = file(
        f"""(float16[16, 9] x) => (top, same) {{
        a = Div (x, by)  {best}  same = Equal (a, top) }}""",
        weights={"by": np.float16(0.7), "one": [1]},
    )
    given = floats(16, 9).astype("float16")
    scaled = given / np.float16(0.7)
    found = results(model, {"x": given}, fallback=True)
    np.testing.assert_array_equal(found["same"], scaled == scaled.max(1, keepdims=True))


def test_a_16_bit_output_is_infinite_for_its_other_readers_too(file):
    model = file("(float16[2] x) => (y, flags) { y = Mul (x, x)  flags = IsInf (y) }")
    found = results(model, {"x": np.float16([400, 2])})
    assert found["flags"].tolist() == np.isinf(found["y"]).tolist() == [True, False]


def test_16_bit_values_that_nobody_sees_are_not_rounded(file):
    model = file("(float16[2] x) => (y) { a = Mul (x, x)  b = Add (a, a)  y = Div (b, a) }")
    assert results(model, {"x": np.float16([400, 2])})["y"].tolist() == [2, 2]


@pytest.mark.parametrize("fallback", [False, True])
def test_a_bug_in_a_converter_is_not_taken_for_a_refusal(fallback, file, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", lambda call: {}["mistake"])
    with pytest.raises(ModelError, match=r"\(Relu\) raised KeyError.*bug") as caught:
        tuner.load_onnx(file("(float[4] x) => (y) { y = Relu (x) }"), fallback=fallback)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    "body",
    [
        "y = Unsqueeze (x, shape)",
        "y = Transpose <perm = [0, 0, 1]> (x)",
        """a = MaxPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_UPPER"> (x)
        b = Unsqueeze (x, shape)  y = Add (a, b)""",
    ],
)
def test_fixing_dimensions_is_not_advised_where_it_cannot_help(body, file):
    with pytest.raises(ModelError) as caught:
        tuner.load_onnx(file(f"(float[1, 1, n] x, int64[2] shape) => (y) {{ {body} }}"))
    assert "fallback=True" in str(caught.value) and "dims" not in str(caught.value)


def test_a_merged_decoder_takes_an_empty_cache_under_any_name(file):
    model = file("""(float[n, 4] states, float[n, 4] past, bool cached) => (float[n, 4] y) {
        y = If <then_branch = t () => (float[n, 4] p) { p = Identity (past) },
                else_branch = e () => (float[n, 4] s) { s = Neg (states) }> (cached) }""")
    run = tuner.compile(tuner.load_onnx(model))
    feeds = {"states": f(5, 4), "past": f(0, 4), "cached": np.array(False)}
    np.testing.assert_array_equal(run(feeds)["y"], -feeds["states"])
    with pytest.raises(TunebookError, match=r"'past' must have shape \[n, 4\]"):
        run(feeds | {"past": f(5, 3)})


def test_loading_says_if_nothing_is_compiled(file):
    with pytest.warns(FallbackWarning, match="nothing in the model is compiled.*Det"):
        tuner.load_onnx(file("(float[2, 2] x) => (y) { y = Det (x) }"), fallback=True)


def test_a_session_grows_the_cache_of_external_attention(file):
    model = file(
        """(float[b, s, 8] x, float[2, b, 2, p, 4] past) => (y, present) { r = Relu (x)
        y, present = com.microsoft.Attention <num_heads = 2> (r, w, bias, "", past) }""",
        weights={"w": (8, 24), "bias": (24,)},
    )
    session = tuner.compile(tuner.load_onnx(model, fallback=True)).session({"past": "present"})
    peer, past = onnxruntime.InferenceSession(model.SerializeToString()), f(2, 3, 2, 0, 4)
    for step in f(3, 3, 1, 8):
        y, past = peer.run(None, {"x": step, "past": past})
        np.testing.assert_allclose(session({"x": step})["y"], y, atol=1e-5)
