"""With `fallback=True`, ONNX Runtime takes the nodes that cannot be compiled."""

import json
import warnings

import numpy as np
import pytest

import tuner
from registry import Registry, TunebookError, dispatch
from registry.errors import FallbackWarning
from tests.tuner.frontends.onnx.networks import floats, save
from tuner.cli import main
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.frontends.onnx.operators import CONVERTERS
from tuner.graph.operators.base import IN_ONNX

pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")

WEIGHTS = {"u": (8, 8), "v": (8, 8), "one": np.array([1]), "zero": np.float32(0)}
ROUTED = """gate = ReduceMax <keepdims = 0> (x, one)
    chosen = Greater (gate, zero)
    places = NonZero (chosen)
    rows = Gather (places, first)
    a = Gather (x, rows)"""
# Each makes `a` of `x`. It has the operators that fall back, and more weights.
BODIES = {
    "rows that data picks": (ROUTED, ["NonZero"], {"first": np.array(0)}),
    "a recurrent layer": (
        """b = MatMul (x, v)  c = Unsqueeze (b, one)
        a = LSTM <hidden_size = 8> (c, w, r)""",
        ["LSTM"],
        {"w": (1, 32, 8), "r": (1, 32, 8)},
    ),
    "a second result": (
        """b, where = TopK (x, eight)  c = Cast <to = 1> (where)  a = Add (b, c)""",
        ["TopK"],
        {"eight": np.array([8])},
    ),
    "a loop that reads from outside": (
        """b = Relu (x)
        a = Loop (steps, "", x) <body = g (int64 i, bool on, float[n, 8] h) => (bool on2, h2) {
            on2 = Identity (on)  m, at = TopK (h, eight)  h2 = Add (m, b) }>""",
        ["Loop"],
        {"steps": np.array(3), "eight": np.array([8])},
    ),
    "a branch on data, beside another step": (
        """b, at = TopK (x, eight)  total = ReduceSum <keepdims = 0> (b)
        test = Greater (total, zero)
        a = If <then_branch = t () => (float[n, 8] p) { p = Relu (x) },
                else_branch = e () => (float[n, 8] q) { q = Neg (x) }> (test)""",
        ["TopK", "If"],
        {"eight": np.array([8])},
    ),
    "a sequence, beside another step": (
        """b, at = TopK (x, eight)  parts = SplitToSequence (b)
        a = ConcatFromSequence <axis = 0> (parts)""",
        ["TopK", "SplitToSequence", "ConcatFromSequence"],
        {"eight": np.array([8])},
    ),
    "a type that we lack": (
        """b = Abs (x)  c = Cast <to = 8> (b)  a = Cast <to = 1> (c)""",
        ["Cast", "Cast"],
        {},
    ),
    "a rank that ONNX cannot tell": (
        """b = Reshape (x, flat)  c = STFT <onesided = 1> (b, step, "", step)
        a = Reshape (c, wide)""",
        ["STFT"],
        {"flat": np.array([1, -1]), "step": np.array(6), "wide": np.array([-1, 8])},
    ),
}


@pytest.fixture(autouse=True)
def without_some_operators(monkeypatch):
    """These stand for the operators that we lack."""
    for op in ("GRU", "LSTM", "NonZero", "STFT", "TopK"):
        monkeypatch.delitem(CONVERTERS if op in CONVERTERS else IN_ONNX, op)


def written(folder, name):
    body, _, more = BODIES[name]
    text = f"net (float[n, 8] x) => (y) {{ {body}  y = MatMul (a, u) }}"
    return save(folder / "net.onnx", text, weights=WEIGHTS | more)


def assert_as_onnx_runtime(run, path, x):
    (expected,) = onnx_runtime(path, 1).run(None, {"x": x})
    np.testing.assert_allclose(run({"x": x})["y"], expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sampled
def test_the_rest_is_compiled(name, tmp_path):
    path = written(tmp_path, name)
    with pytest.raises(TunebookError, match="fallback=True, or --fallback"):
        tuner.load_onnx(path)
    model = tuner.load_onnx(path, fallback=True)
    assert [step.operator for step in model.external_steps] == BODIES[name][1]
    run = tuner.compile(model)
    for x in (floats(5, 8), -abs(floats(3, 8)), floats(1, 8)):
        assert_as_onnx_runtime(run, path, x)
    kinds = [row.resolution.kind for row in run.profile({"x": floats(5, 8)}, runs=1)]
    assert kinds.count("external") == 1 + ("branch" in name) and kinds[-1] == "default"


def test_a_size_from_data_is_tuned_as_it_came(tmp_path):
    model = tuner.load_onnx(written(tmp_path, "rows that data picks"), {"n": 9}, fallback=True)
    x, out = floats(9, 8) - 1, {"y": np.zeros((9, 8), "float32")}
    with Registry(":memory:") as db:
        tuner.tune(model, db, trials=1, dims={"nonzero_1": [(x.max(1) > 0).sum()]})
        with dispatch(db):
            run = tuner.compile(model)
    assert run.profile({"x": x}, runs=1)[-1].resolution.kind == "exact"
    assert run({"x": abs(x)}, out=out)["y"] is out["y"] and out["y"].any()
    with pytest.raises(TunebookError, match=r"must have shape \[9, 8\]"):
        run({"x": floats(4, 8)})
    with pytest.raises(TunebookError, match="ONNX Runtime runs some of it: NonZero"):
        run.save(tmp_path / "net.tunebook")


def test_sizes_that_were_wrongly_taken_for_equal_still_give_the_right_result(tmp_path):
    text = f"net (float[n, 8] x) => (y) {{ {ROUTED}  y = Add (a, x) }}"
    path = save(tmp_path / "net.onnx", text, weights=WEIGHTS | {"first": np.array(0)})
    run, x = tuner.compile(tuner.load_onnx(path, fallback=True)), -np.ones((4, 8), "float32")
    assert_as_onnx_runtime(run, path, -x)
    x[2] = 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            assert_as_onnx_runtime(run, path, x)
    assert [warning.category for warning in caught] == [FallbackWarning]


def test_a_session_feeds_the_state_of_an_external_step(tmp_path):
    text = """net (float[1, 1, 8] x, float[1, 1, 8] h) => (y, float[1, 1, 8] next) {
        all, next = GRU <hidden_size = 8> (x, w, r, "", "", h)  y = MatMul (next, u) }"""
    path = save(
        tmp_path / "net.onnx", text, weights={"u": (8, 8), "w": (1, 24, 8), "r": (1, 24, 8)}
    )
    session = tuner.compile(tuner.load_onnx(path, fallback=True)).session({"h": "next"})
    peer, h = onnx_runtime(path, 1), np.zeros((1, 1, 8), "float32")
    for x in floats(3, 1, 1, 8):
        y, h = peer.run(None, {"x": x, "h": h})
        np.testing.assert_allclose(session({"x": x})["y"], y, atol=1e-5)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TUNEBOOK_DB", str(tmp_path / "schedules.db"))
    common = [str(written(tmp_path, "rows that data picks")), "--dim", "n=6", "--fallback"]

    def run(*arguments):
        assert main([*arguments, *common, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run("tune", "--trials", "1", "-q")
    *ours, step = run("explain")
    assert {answer["kind"] for answer in ours} == {"exact"}
    assert step["kind"] == "external" and 0 < step["share"] < 1 and "NonZero" in step["explanation"]
    (report,) = run("bench", "--rounds", "1")
    assert [layer["kind"] for layer in report["layers"]].count("external") == 1
    assert main(["explain", *common]) == main(["bench", *common, "--rounds", "1"]) == 0
    assert "of the time\n  It runs in ONNX Runtime. NonZero" in capsys.readouterr().out
