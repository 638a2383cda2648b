"""Valid files at the limits of what exporters write, and small files that ask for much."""

import os

import numpy as np
import pytest

import tuner
from registry import Registry, TunebookError, dispatch
from registry.errors import DispatchError
from registry.workload.scalar.expr import Op, walk
from tests.tuner.frontends.onnx.networks import assert_right, floats, residual, save
from tuner.graph import tensors


def compiled(path, text, **options):
    return tuner.compile(tuner.load_onnx(save(path / "m.onnx", text, **options)))


def test_a_slice_longer_than_its_dynamic_axis(tmp_path):
    text = "net (float[b, n] x) => (y) { head = Slice (x, zero, six, one)  y = Relu (head) }"
    run = compiled(tmp_path, text, weights={"zero": [0], "six": [6], "one": [1]})
    for shape in ((2, 9), (2, 4), (3, 4), (1, 0)):
        assert_right(run, tmp_path / "m.onnx", {"x": floats(*shape)})
    assert len(run._special.__self__._by_sizes) == 2  # The batch stays dynamic.
    assert [row.name for row in run.profile({"x": floats(2, 4)})] == ["y"]


@pytest.mark.parametrize("other", ["m", "4"])
def test_a_dynamic_size_of_one_broadcasts(other, tmp_path):
    run = compiled(
        tmp_path, f"net (float[n, 2] a, float[{other}, 2] b) => (y) {{ y = Sub (a, b) }}"
    )
    for n, m in ((4, 4), (1, 4), (3, 1))[: 3 if other == "m" else 2]:
        assert_right(run, tmp_path / "m.onnx", {"a": floats(n, 2), "b": floats(m, 2) * 3})
    with pytest.raises(TunebookError, match=r"must have shape|cannot run with n = 3"):
        run({"a": floats(3, 2), "b": floats(4, 2)})


def test_a_special_case_obeys_the_block_that_compiled_the_model(tmp_path):
    text = "net (float[n] a, float[m] b) => (y) { y = Add (a, b) }"
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text))
    inputs = {"a": floats(3), "b": floats(1)}
    with Registry(tmp_path / "r.db") as db:
        db.commit_manual(model, lambda task, sch: True)
        with dispatch(db, share=False, on_miss="error"):
            run = tuner.compile(model)
        with pytest.raises(DispatchError):
            run(inputs)
    assert_right(run, tmp_path / "m.onnx", inputs)  # The registry is closed by now.


def test_a_comparison_of_sizes_decides_a_shape(tmp_path):
    text = """net (float[n] x, float[1, 2] row) => (y) {
        n = Shape (x)  fewer = Sub (n, one)  asked = Concat <axis = 0> (fewer, keep)
        kept = Equal (asked, keep)  shape = Where (kept, one, asked)  y = Expand (row, shape)
    }"""
    run = compiled(tmp_path, text, weights={"one": [1], "keep": [-1]})
    shapes = [run({"x": floats(n), "row": floats(1, 2)})["y"].shape for n in (6, 2, 1, 0)]
    assert shapes == [(5, 2), (1, 2), (0, 2), (1, 2)]


def test_sizes_in_int32_keep_their_type_and_stay_sizes(tmp_path):
    text = """net (float[n, m] x) => (count, y) {
        wide = Shape (x)  narrow = Cast <to = 6> (wide)  count = ReduceProd (narrow)
        shape = Cast <to = 7> (count)  y = Reshape (x, shape)
    }"""
    assert_right(compiled(tmp_path, text), tmp_path / "m.onnx", {"x": floats(3, 5)})


def test_different_names_stay_different_dimensions(tmp_path):
    text = 'net (float["ширина", "высота", "a+b", "a-b", "2"] x) => (y) { y = Neg (x) }'
    path = save(tmp_path / "m.onnx", text)
    assert tuner.load_onnx(path, {"2": 1}).dims == ("a_b", "a_b_2", "высота", "ширина")
    model = tuner.load_onnx(path, {"a-b": 2, "a_b": 3, "2": 1})
    assert_right(tuner.compile(model), path, {"x": floats(4, 5, 3, 2, 1)})


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize("size", ["5", "n"])
def test_one_window_may_overhang_the_whole_input(op, size, tmp_path):
    window = "kernel_shape = [900], strides = [900], ceil_mode = 1"
    run = compiled(tmp_path, f"net (float[2, 3, {size}] x) => (y) {{ y = {op} <{window}> (x) }}")
    x = floats(2, 3, 5)
    expected = (x.max if op == "MaxPool" else x.mean)(-1, keepdims=True)
    np.testing.assert_allclose(run({"x": x})["y"], expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("op", ["Concat <axis = 0>", "Max", "Mean"])
def test_a_node_of_many_inputs(op, tmp_path):
    names = [f"x{n}" for n in range(300)]
    nodes = " ".join(f"{name}n = Neg ({name})" for name in names)
    text = f"""net ({", ".join(f"float[2] {name}" for name in names)}) => (y) {{
        {nodes}  y = {op} ({", ".join(f"{name}n" for name in names)})
    }}"""
    inputs = dict(zip(names, floats(300, 2), strict=True))
    assert_right(compiled(tmp_path, text), tmp_path / "m.onnx", inputs)


def test_few_of_many_data_files_are_held_open(tmp_path):
    weights = {f"w{n}": (5000,) for n in range(60)}
    text = f"net (float[5000] x) => (y) {{ y = Sum (x, {', '.join(weights)}) }}"
    apart = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    path = save(tmp_path / "m.onnx", text, weights=weights, **apart)
    before = len(os.listdir("/proc/self/fd"))
    model = tuner.load_onnx(path)
    assert len(os.listdir("/proc/self/fd")) < before + 20
    assert_right(tuner.compile(model), path, {"x": floats(5000)})
    (tmp_path / "w59").unlink()
    with pytest.raises(TunebookError, match=r"cannot read .*w59"):
        tuner.compile(model)


def test_external_data_behind_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (blobs, snapshot):
        folder.mkdir()
    real = residual(blobs / "m.onnx", save_as_external_data=True, location="data")
    expected = tuner.compile(tuner.load_onnx(real, {"batch": 1}))({"image": floats(1, 3, 8, 8)})
    (snapshot / "data").symlink_to((blobs / "data").rename(blobs / "1234"))
    (snapshot / "m.onnx").symlink_to(real)
    run = tuner.compile(tuner.load_onnx(snapshot / "m.onnx", {"batch": 1}))
    np.testing.assert_array_equal(run({"image": floats(1, 3, 8, 8)})["logits"], expected["logits"])
    (snapshot / "copy.onnx").write_bytes(real.read_bytes())
    with pytest.raises(TunebookError, match="is a link to outside the model's folder"):
        tuner.load_onnx(snapshot / "copy.onnx")


DOUBLINGS = " ".join(f"d{n + 1} = Concat <axis = 0> (d{n}, d{n})" for n in range(34))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Expand (d0, vast)  c = Exp (a)",
        "a = Expand (d0, vast)  c = ReduceSum (a)",
        "c = Range (first, last, step)",
        "c = Pad (d0, vast)",
        f"{DOUBLINGS}  c = Identity (d34)",
    ],
    ids=range(5),
)
def test_a_vast_constant_is_refused_before_it_is_made(nodes, tmp_path):
    weights = {"d0": np.float32([1]), "vast": [2**17, 2**17] if "Expand" in nodes else [2**33] * 2}
    weights |= {"first": np.float32(0), "last": np.float32(2**34), "step": np.float32(1)}
    text = f"net (float[1] x) => (y) {{ {nodes}  y = Add (x, c) }}"
    with pytest.raises(TunebookError, match=r"the limit is 1 GiB|too long to compute a constant"):
        tuner.load_onnx(save(tmp_path / "m.onnx", text, weights=weights))


def test_a_constant_that_is_used_twice_is_computed_once(tmp_path, monkeypatch):
    nodes = " ".join(f"a{n} = Neg (w{n})  w{n + 1} = Max (a{n}, w{n})" for n in range(40))
    text = f"net (float[5000] x) => (y) {{ {nodes}  y = Add (x, w40) }}"
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"w0": floats(5000)}))
    made, extract = [], tensors.extract
    monkeypatch.setattr(tensors, "extract", lambda stages: made.append(0) or extract(stages))
    y = tuner.compile(model)({"x": np.zeros(5000, "float32")})["y"]
    np.testing.assert_array_equal(y, abs(floats(5000)))
    assert len(made) == 80


@pytest.mark.parametrize("size", ["40000", "n"])
@pytest.mark.parametrize("flags", ["reverse = 0", "reverse = 1, exclusive = 1"])
def test_a_long_cumulative_sum_costs_little_more_than_its_length(size, flags, tmp_path):
    text = f"net (int32[2, {size}] x) => (y) {{ y = CumSum <{flags}> (x, axis) }}"
    path = save(tmp_path / "m.onnx", text, weights={"axis": np.int64(1)})
    x = np.random.default_rng(0).integers(-99, 99, (2, 40000), "int32")
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"x": x})
    fixed = tuner.load_onnx(path, {"n": 40000} if size == "n" else {})
    assert sum(task.workload.flops for task in fixed.tasks) < 200 * x.size


@pytest.mark.parametrize(
    ("nodes", "divides"),
    [
        ("q = Div (x, c)  y = Erf (q)", False),
        ("s = MatMul (x, x)  q = Div (s, c)  m = Add (q, x)  y = Softmax (m)", False),
        ("q = Div (x, c)  y = Relu (q)", True),
        ("s = MatMul (x, x)  y = Div (s, c)", True),
    ],
)
def test_only_known_patterns_multiply_by_a_reciprocal(nodes, divides, tmp_path):
    text = f"net (float[4, 4] x) => (y) {{ {nodes} }}"
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"c": np.float32(41)}))
    stages = [s for task in model.tasks for s in task.workload.stages if "softmax" not in s.name]
    assert divides == any(isinstance(n, Op) and n.op == "div" for s in stages for n in walk(s.body))


def test_masked_attention_hides_no_nan(tmp_path):
    text = "net (float[1, 1, 3, 2] q, float[1, 1, 3, 2] k, bool[3, 3] on) => (y) {"
    run = compiled(tmp_path, text + " y = Attention (q, k, k, on) }", opset=23)
    q, k, on = (
        floats(1, 1, 3, 2),
        floats(1, 1, 3, 2),
        np.array([[1, 1, 0], [0, 0, 0], [0, 1, 0]], bool),
    )
    q[0, 0, 0, 0] = np.nan
    y = run({"q": q, "k": k, "on": on})["y"][0, 0]
    np.testing.assert_allclose(y, [[np.nan] * 2, [0, 0], k[0, 0, 1]], rtol=1e-6)


def test_resizing_keeps_ties_and_whole_numbers(tmp_path):
    text = 'net (uint8[n] x) => (y) { y = Resize <mode = "{}", nearest_mode = "{}"> (x, , , to) }'
    for mode, rounding, x, expected in (
        ("nearest", "round_prefer_ceil", range(20), [1, 5, 8, 11, 15, 18]),
        ("nearest", "round_prefer_floor", range(20), [1, 4, 8, 11, 14, 18]),
        ("linear", "floor", [251] * 11, [251] * 6),
    ):
        filled = text.replace("{}", mode, 1).replace("{}", rounding, 1)
        run = compiled(tmp_path, filled, weights={"to": [6]})
        assert run({"x": np.array(x, "uint8")})["y"].tolist() == expected


def test_sampling_far_outside_gives_the_border(tmp_path):
    text = """net (float[1, 1, 2, 2] x, float[1, 1, 1, 2] grid) => (y) {
        y = GridSample <padding_mode = "border"> (x, grid)
    }"""
    x, grid = floats(1, 1, 2, 2), np.float32([[[[1e20, -np.inf]]]])
    assert compiled(tmp_path, text)({"x": x, "grid": grid})["y"].item() == x[0, 0, 0, 1]


def test_the_benchmark_opts_out_of_telemetry_unless_the_user_chose(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    from tuner.cli.commands.bench_model import onnx_runtime

    path = save(tmp_path / "m.onnx", "net (float[2] x) => (float[2] y) { y = Neg (x) }")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    onnx_runtime(path, 1)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "true")
    onnx_runtime(path, 1)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "true"
