"""Whole models: what they become, and how they run."""

import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from tests.tuner.frontends.onnx.networks import (
    assert_right,
    encoder,
    floats,
    residual,
    save,
    sentence,
)
from tuner.build.arena import buffers_of
from tuner.runtime import jit
from tuner.runtime.program import sized_shape


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return residual(tmp_path_factory.mktemp("cnn") / "cnn.onnx")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    path = encoder(tmp_path_factory.mktemp("bert") / "bert.onnx")
    return path, tuner.compile(tuner.load_onnx(path))


def _stages(model):
    return [[stage.name for stage in layer.workload.stages] for layer in model.layers]


def test_a_cnn_is_fused_and_stays_channels_last(cnn):
    model = tuner.load_onnx(cnn, {"batch": 2})
    block = ["pad", "conv2d", "add", "add_1", "relu"]
    assert _stages(model) == [
        ["view", "pad", "conv2d"],
        ["pad", "pool"],
        block,
        block,
        ["sum", "mean"],
        ["matmul", "add"],
    ]
    assert [layer.workload.outputs[0].shape[-1] for layer in model.layers] == [24] * 5 + [5]
    assert [task.weight for task in model.tasks] == [1, 1, 2, 1, 1]
    assert_right(tuner.compile(model), cnn, {"image": floats(2, 3, 8, 8)})


def test_binding_at_load_gives_the_dynamic_models_workloads(cnn):
    dynamic, bound = tuner.load_onnx(cnn), tuner.load_onnx(cnn, {"batch": 1})
    assert (dynamic.dims, bound.dims) == (("batch",), ())
    assert [t.workload.bind(batch=1) for t in dynamic.tasks] == [t.workload for t in bound.tasks]


def test_an_empty_batch(cnn):
    run = tuner.compile(tuner.load_onnx(cnn))
    assert run({"image": floats(0, 3, 8, 8)})["logits"].shape == (0, 5)
    assert_right(run, cnn, {"image": floats(3, 3, 8, 8)})


def test_attention_is_one_kernel_after_one_product(bert):
    model = bert[1].model
    products = [sum("matmul" in name for name in names) for names in _stages(model)]
    assert sorted(products) == [0, 0, 0, 1, 1, 2]  # Embedding, mask, norm; QKV, output; attention
    assert model.dims == ("batch", "length")  # The mask's own names turn out to be the same.


@pytest.mark.parametrize("second", ["Add (p, bias)", "Reshape (p, heads)"])
def test_projections_merge_without_their_biases(second, tmp_path):
    text = f"""net (float[3, 8] x) => (q, k) {{
        o = MatMul (x, u)  q = Reshape (o, heads)
        p = MatMul (x, v)  r = {second}  k = Reshape (r, heads)
    }}"""
    weights = {"u": (8, 4), "v": (8, 6), "bias": (6,), "heads": [3, 2, -1]}
    path = save(tmp_path / "m.onnx", text, weights=weights)
    model = tuner.load_onnx(path)
    assert sum("matmul" in names for names in _stages(model)) == 1
    assert_right(tuner.compile(model), path, {"x": floats(3, 8)})


def test_every_size_runs_without_compiling(bert, monkeypatch):
    path, run = bert
    monkeypatch.setattr(jit, "compile_object", None)
    for sizes in ((1, 1), (2, 7), (1, 20), (3, 16), (2, 7)):
        assert_right(run, path, sentence(*sizes))
    assert run(sentence(0, 4))["y"].shape == (0, 4, 16)
    assert run(sentence(2, 0))["y"].shape == (2, 0, 16)


def test_threads_share_a_model_and_results_are_their_own(bert):
    run, inputs = bert[1], [sentence(2, length) for length in (3, 20, 9, 20)] * 10
    expected = [run(each)["y"].copy() for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, inputs))
    for result, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result["y"], want)


def test_inputs_may_be_strided_or_byte_swapped(bert):
    given = sentence(2, 5)
    odd = {"ids": np.asfortranarray(given["ids"]), "mask": given["mask"].astype(">i8")}
    np.testing.assert_array_equal(bert[1](odd)["y"], bert[1](given)["y"])


def test_buffers_are_reused(cnn):
    model = tuner.load_onnx(cnn)
    slots = (sized_shape(x, dict.fromkeys(model.dims, 4)) for x in buffers_of(model).slots)
    stem, pooled = 4 * 8 * 8 * 24 * 4, 4 * 4 * 4 * 24 * 4
    assert sum(map(max, slots)) == stem + pooled


def test_outputs_that_are_inputs_constants_repeats_or_read_again(tmp_path):
    text = """net (float[2, 3] x, float[1] unused) => (x, same, w, y, again, z, shape) {
        same = Identity (x)
        y = Relu (x)
        again = Transpose (y)
        z = MatMul (y, w)
        shape = Shape (z)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"w": (3, 4)})
    run, inputs = tuner.compile(tuner.load_onnx(path)), {"x": floats(2, 3), "unused": floats(1)}
    assert_right(run, path, inputs)
    assert not np.shares_memory(run(inputs)["x"], inputs["x"])


def test_dynamic_height_and_width(tmp_path):
    text = """net (float[1, 4, h, w] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, k)
        b = Resize <mode = "nearest"> (a, , twice)
        y = AveragePool <kernel_shape = [2, 2]> (b)
    }"""
    weights = {"k": (8, 4, 3, 3), "twice": np.array([1, 1, 2, 2], "float32")}
    path = save(tmp_path / "m.onnx", text, weights=weights)
    run = tuner.compile(tuner.load_onnx(path))
    for size in ((5, 8), (12, 3)):
        assert_right(run, path, {"x": floats(1, 4, *size)})


def test_external_data(tmp_path):
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path = residual(tmp_path / "cnn.onnx", **options)
    assert path.stat().st_size < 4000
    run = tuner.compile(tuner.load_onnx(path, {"batch": 2}))
    assert_right(run, path, {"image": floats(2, 3, 8, 8)})


def test_only_packed_weights_are_kept(tmp_path):
    text = "net (float[4, 400] x) => (y) { y = MatMul (x, w) }"
    path, size = save(tmp_path / "m.onnx", text, weights={"w": (400, 512)}), 400 * 512 * 4
    tuner.compile(tuner.load_onnx(path))  # What is built once a process is not counted.
    tracemalloc.start()
    try:
        model = tuner.load_onnx(path)
        loaded = tracemalloc.get_traced_memory()[1]
        run = tuner.compile(model)
        gc.collect()
        compiled = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert loaded < size / 4
    assert size <= compiled < 1.5 * size
    assert_right(run, path, {"x": floats(4, 400)})


def test_a_second_start_compiles_nothing_and_onnx_still_imports(cnn):
    tuner.compile(tuner.load_onnx(cnn, {"batch": 2}))
    script = f"""
import sys, tuner
from tuner.backends.cpu import codegen
codegen.generate = None
tuner.compile(tuner.load_onnx({str(cnn)!r}, {{"batch": 2}}))
assert "onnx" not in sys.modules
import onnx
onnx.checker.check_model(onnx.load({str(cnn)!r}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tuned_records_serve_the_model_and_other_batches(tmp_path):
    text = """net (float[n, 32] x) => (y) {
        a = MatMul (x, u)  b = Relu (a)  c = MatMul (b, v)  y = Relu (c)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"u": (32, 32), "v": (32, 32)})
    model, inputs = tuner.load_onnx(path), {"x": floats(12, 32)}
    with Registry(":memory:") as db:
        (result,) = tuner.tune(model, db, trials=3, dims={"n": [12]}, seed=0)
        with dispatch(db) as context:
            run = tuner.compile(model)
    assert (result.error, result.task.weight, context.misses) == (None, 2, [])
    assert_right(run, path, inputs)
    layers = run.profile(inputs, runs=2)
    assert [(x.name, x.resolution.record.id) for x in layers] == [(n, result.best.id) for n in "ac"]
    assert all(x.seconds > 0 and x.resolution.kind == "exact" for x in layers)
    assert {x.resolution.kind for x in run.profile({"x": floats(13, 32)}, runs=1)} == {"shared"}


def test_commit_manual_takes_a_model(cnn):
    def convolutions_only(task, sch):
        if sch.anchor.name != "conv2d":
            return False
        sch.anchor.parallel(sch.anchor.loops[0])
        return True

    model, inputs = tuner.load_onnx(cnn, {"batch": 2}), {"image": floats(2, 3, 8, 8)}
    with Registry(":memory:") as db, dispatch(db):
        assert len(db.commit_manual(model, convolutions_only)) == 2
        run = tuner.compile(model)
    kinds = [layer.resolution.kind for layer in run.profile(inputs, runs=1)]
    assert kinds == ["manual", "default", "manual", "manual", "default", "default"]
    assert_right(run, cnn, inputs)


@pytest.mark.parametrize(("kind", "tolerance"), [("float", 2e-7), ("double", 1e-15)])
def test_sines_of_large_angles(kind, tolerance, tmp_path):
    text = f"net ({kind}[2004] x) => (sin, cos) {{ sin = Sin (x)  cos = Cos (x) }}"
    run = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text)))
    x = np.r_[np.geomspace(1e-9, 1e6, 1000), -np.arange(1001), np.inf, np.nan, 1e30]
    x = x.astype(run.model.inputs["x"].dtype)
    for name, result in run({"x": x}).items():
        with np.errstate(invalid="ignore"):
            expected = getattr(np, name)(x.astype("float64"))
        np.testing.assert_allclose(result[:-1], expected[:-1], rtol=0, atol=tolerance)
        assert abs(result[-1]) <= 1 + tolerance


def test_a_channel_shuffle_is_copied_once_for_all_its_readers(tmp_path):
    text = """net (float[1, 8, 3] x) => (y) {
        a = Reshape (x, groups)  b = Transpose <perm = [0, 2, 1, 3]> (a)  c = Reshape (b, whole)
        left, right = Split <axis = 1, num_outputs = 2> (c)
        y = Sub (left, right)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"groups": [1, 2, 4, 3], "whole": [1, 8, 3]})
    model = tuner.load_onnx(path)
    assert _stages(model) == [["copy"], ["sub"]]
    assert_right(tuner.compile(model), path, {"x": floats(1, 8, 3)})


def test_a_quotient_that_is_rounded_is_exact(tmp_path):
    text = """net (float[50] x) => (floor, whole) {
        a = Div (x, by)  floor = Floor (a)
        b = Div (x, by)  c = Neg (b)  whole = Cast <to = 7> (c)
    }"""
    path = save(tmp_path / "m.onnx", text, weights={"by": np.float32(41)})
    run = tuner.compile(tuner.load_onnx(path))
    assert_right(run, path, {"x": np.arange(50, dtype="float32") * 41})


def test_a_repeated_rotary_table_is_computed_once(tmp_path):
    text = """net (float[4] x) => (y, z) {
        a = Cos (x)  y = Add (a, x)
        b = Cos (x)  z = Mul (b, x)
    }"""
    path = save(tmp_path / "m.onnx", text)
    model = tuner.load_onnx(path)
    assert _stages(model) == [["cos"], ["add"], ["mul"]]
    assert_right(tuner.compile(model), path, {"x": floats(4)})


def test_only_stray_denormals_in_products_count_as_zero(tmp_path):
    text = """net (float[1,2] x) => (mixed, small, scaled) {
        product = MatMul (x, stray)  mixed = Add (product, bias)
        small = MatMul (x, faint)  scaled = Mul (x, factors)
    }"""
    tiny = np.float32(2.0**-130)
    weights = {
        "stray": np.float32([[1, -tiny], [2, tiny / 2]]),
        "bias": np.float32([1, tiny]),
        "faint": np.full((2, 3), tiny),
        "factors": np.float32([1, tiny]),
    }
    run = tuner.compile(tuner.load_onnx(save(tmp_path / "m.onnx", text, weights=weights)))
    results = {name: y.tolist() for name, y in run({"x": np.float32([[4, 4]])}).items()}
    assert results == {"mixed": [[13, 0]], "small": [[8 * tiny] * 3], "scaled": [[4, 4 * tiny]]}
