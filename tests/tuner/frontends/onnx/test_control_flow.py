"""`If`, `Loop` and `Scan` against ONNX Runtime, and what the rest of the tuner makes of them."""

import json
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from registry.errors import ArgumentError, ModelError
from tests.tuner.frontends.onnx.networks import agreeing, floats, save
from tuner.build.in_place import updating_in_place
from tuner.graph.hashes import structural_hash
from tuner.serving.controls import Swap, items_in

NESTED = """net (float[n, 8] x, int64 turns) => (float[m, 8] y, float[t, 8] sums) {
    doubled = Add (x, x)
    y, sums = Loop (turns, , x) <body = each (int64 i, bool on, float[a, 8] h)
            => (bool go, float[b, 8] next, float[8] sum) {
        go = Identity (on)
        parity = Mod (i, two)
        is_odd = Cast <to = 9> (parity)
        next = If (is_odd) <
            then_branch = odd () => (float[c, 8] longer) {
                longer = Concat <axis = 0> (doubled, h)
            },
            else_branch = even () => (float[d, 8] mixed) {
                product = MatMul (h, w)
                mixed = Tanh (product)
            }>
        sum = ReduceSum <keepdims = 0> (next, first)
    }>
}"""
WEIGHTS = {"two": 2, "first": [0], "w": (8, 8)}


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return save(tmp_path_factory.mktemp("nested") / "m.onnx", NESTED, weights=WEIGHTS)


def test_a_branch_in_a_loop_changes_what_that_carries(nested):
    check = agreeing(nested)
    for rows, turns in ((3, 5), (1, 1), (0, 2), (40, 9)):
        check(x=floats(rows, 8), turns=np.array(turns))
    results = check.run({"x": floats(2, 8), "turns": np.array(-3)})
    assert (results["y"] == floats(2, 8)).all()
    assert results["sums"].shape == (0, 8)
    rows = check.run.profile({"x": floats(2, 8), "turns": np.array(1)}, runs=1)
    seconds = {row.name: row.seconds for row in rows}
    assert seconds["product"] > 0 == seconds["longer"]


def test_it_is_saved_and_runs_without_the_compiler_or_onnx(nested, tmp_path, monkeypatch):
    run, given = tuner.compile(tuner.load_onnx(nested)), {"x": floats(3, 8), "turns": np.array(4)}
    run.save(path := tmp_path / "m.tunebook")
    program = f"""import json, sys, numpy as np, tuner
y = tuner.load({str(path)!r})({{"x": np.float32({given["x"].tolist()}), "turns": np.array(4)}})["y"]
print(json.dumps([y.tolist(), list(sys.modules)]))"""
    y, modules = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert y == run(given)["y"].tolist()
    assert {"onnx", "onnxruntime", "torch", "tuner.graph"}.isdisjoint(modules)
    assert str(tuner.load(path).model).split("\n")[1:] == str(run.model).split("\n")[1:]
    monkeypatch.setattr("tuner.serving.image.VERSION", 0)
    with pytest.warns(UserWarning, match="rebuilt"):
        assert tuner.load(path)(given)["y"].tolist() == y


def test_passes_hashes_and_tasks_see_inside(nested, tmp_path):
    model = tuner.load_onnx(nested)
    assert re.search(r"(?m)^ {8}%\d+: f32\[y_2,8\] = MatMul\(.*  # product$", str(model))
    assert any(task.name == "m:product" for task in model.tasks)
    other = save(tmp_path / "m.onnx", NESTED.replace("Tanh", "Relu"), weights=WEIGHTS)
    assert structural_hash(tuner.load_onnx(other).source) != structural_hash(model.source)
    assert "MatMul[precision='int8']" in str(tuner.load_onnx(nested, precision="int8"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["samples", "dims", "block"])
def test_layers_in_regions_are_tuned_at_the_sizes_that_data_gives(nested, way):
    model, given = tuner.load_onnx(nested), {"x": floats(3, 8), "turns": np.array(1)}
    with Registry(":memory:") as db:
        if way == "block":
            with dispatch(db) as block:
                tuner.compile(model)(given)
            tuner.tune(block, db, trials=1)
        else:
            tuner.tune(model, db, trials=1, **{way: [given] if way == "samples" else {"n": [3]}})
        with dispatch(db):
            rows = tuner.compile(model).profile(given, runs=1)
    assert {row.name: row.resolution.kind for row in rows}["product"] == "exact"


def test_a_gpu_refuses_it_or_leaves_it_to_the_other_runtime(nested, monkeypatch):
    with pytest.raises(ModelError, match=r"only a CPU can follow\. With fallback=True"):
        tuner.compile(tuner.load_onnx(nested), "cuda -arch=sm_90")
    monkeypatch.setattr("tuner.build.compile.AlternatingModel", lambda model, *_: model)
    model = tuner.compile(tuner.load_onnx(nested, fallback=True), "cuda -arch=sm_90")
    assert [step.operator for step in model.external_steps] == ["Loop"]


def test_a_loop_ends_by_its_condition_or_by_an_interrupt(tmp_path):
    text = """net (float x, float step) => (float y) {
        starts = Less (x, limit)
        y = Loop (, starts, x) <body = each (int64 i, bool on, float a) => (bool go, float b) {
            b = Add (a, step)
            go = Less (b, limit)
        }>
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"limit": np.float32(100)}))
    for x in (0, 99, 200):
        check(x=np.array(x, "f"), step=np.array(7, "f"))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            check.run({"x": np.array(0, "f"), "step": np.array(0, "f")})
    finally:
        signal.signal(signal.SIGINT, before)
    check(x=np.array(1, "f"), step=np.array(2, "f"))


def test_a_loop_that_joins_to_its_value_appends_in_place(tmp_path):
    text = """net (float[2, 3] x, int64[n] counts) => (float[m, 3] y) {
        turns = Size (counts)
        y = Loop (turns, , x) <body = each (int64 i, bool on, float[a, 3] all)
                => (bool go, float[b, 3] more) {
            go = Identity (on)
            count = Gather (counts, i)
            end = Unsqueeze (count, first)
            rows = Slice (x, first, end)
            more = Concat <axis = 0> (all, rows)
        }>
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text, weights={"first": [0]}))
    for counts in ([], [1], [2, 0, 1, 9] * 50):
        check(x=floats(2, 3), counts=np.array(counts, np.int64))
    assert "body(%3: i64[()], %4: bool[()]):" in str(check.run.model)


def test_a_loop_updates_what_it_carries_in_place(tmp_path):
    text = """net (float[n, 3] x) => (y, z) {
        shape = Shape (x)
        turns = Gather (shape, zero)
        y, z = Loop (turns, , x, x) <body = each (int64 i, bool on, float[n, 3] a, float[n, 3] c)
                => (bool go, b, d) {
            go = Identity (on)
            place = Unsqueeze (i, both)
            row = ReduceSum (a, first)
            b = ScatterND (a, place, row)
            changed = ScatterND (c, place, row)
            d = Sub (changed, c)
        }>
    }"""
    check = agreeing(
        save(tmp_path / "m.onnx", text, weights={"zero": 0, "first": [0], "both": [0, 1]})
    )
    for rows in (4, 1):
        check(x=floats(rows, 3))
    routine = updating_in_place(check.run.model).wiring.routine
    assert sum(isinstance(item, Swap) for item in items_in(routine)) == 1


@pytest.mark.slow
def test_sizes_that_a_branch_took_for_equal_may_broadcast(tmp_path):
    text = """net (bool c, float[n] x, float[m] z) => (y) {
        y = If (c) <then_branch = a () => (u) { u = Add (x, z) },
            else_branch = b () => (v) { v = Neg (x) }>
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text))
    for c, n, m in ((True, 3, 3), (False, 3, 2), (True, 3, 1), (True, 1, 4)):
        check(c=np.array(c), x=floats(n), z=floats(m))
    with pytest.raises(ArgumentError, match="'u' needs m to equal n"):
        check.run({"c": np.array(True), "x": floats(3), "z": floats(2)})


def test_a_scan_goes_along_any_axis_in_either_direction(tmp_path):
    text = """net (float[2] h, float[2, n] x, float[m, 2] z) => (float[2] last, float[2, n] ys) {
        last, ys = Scan (h, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            body = each (float[2] a, float[2] u, float[2] v) => (float[2] b, float[2] y) {
                y = Mul (a, u)
                b = Add (y, v)
            }>
    }"""
    check = agreeing(save(tmp_path / "m.onnx", text))
    assert repr(check.run.model.outputs["ys"]) == "f32[2,n]"
    for length in (1, 6):
        check(h=floats(2), x=floats(2, length), z=floats(length, 2))
    with pytest.raises(ArgumentError, match="m <= n"):
        check.run({"h": floats(2), "x": floats(2, 3), "z": floats(4, 2)})


def test_results_whose_shapes_cannot_agree_are_errors(tmp_path):
    text = """net (int64 turns) => (int64[a, b] y) {
        y = Loop (turns, "") <body = each (int64 i, bool on) => (bool go, int64[c] row) {
            go = Identity (on)
            row = Range (zero, i, one)
        }>
    }"""
    run = tuner.compile(
        tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"zero": 0, "one": 1}))
    )
    assert run({"turns": np.array(1)})["y"].shape == (1, 0)
    with pytest.raises(ArgumentError, match="one shape at every turn"):
        run({"turns": np.array(2)})
    text = """net (bool c, float[2, 1] x) => (float y) {
        y = If (c) <then_branch = a () => (float u) { u = Squeeze (x) },
            else_branch = b () => (float v) { v = Identity (x) }>
    }"""
    with pytest.raises(ModelError, match=r"result 0 as float32\[2\] and float32\[2, 1\]"):
        tuner.load_onnx(save(tmp_path / "m.onnx", text))


def test_a_value_that_a_branch_leaves_unset_may_be_passed_on_but_not_read(tmp_path):
    text = """net (float[n, 2] x, bool leaves, bool skips) => (float[m, 2] y) {
        rest = If (leaves) <
            then_branch = left () => (unset) { unset = Constant <value = float {0}> () },
            else_branch = stayed () => (longer) { longer = Concat <axis = 0> (x, x) }>
        y = If (skips) <
            then_branch = early () => (negated) { negated = Neg (x) },
            else_branch = late () => (same) { same = Identity (rest) }>
    }"""
    run, x = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text))), floats(3, 2)
    yes, no = np.array(True), np.array(False)
    np.testing.assert_array_equal(run({"x": x, "leaves": yes, "skips": yes})["y"], -x)
    np.testing.assert_array_equal(run({"x": x, "leaves": no, "skips": no})["y"], [*x, *x])
    with pytest.raises(ArgumentError, match="a tensor where a branch gave a scalar"):
        run({"x": x, "leaves": yes, "skips": no})
