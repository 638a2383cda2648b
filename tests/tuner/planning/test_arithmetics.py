"""The arithmetics that only a plan has: conditioned bytes, and convolutions by rows or tiles."""

import numpy as np
import pytest

import tuner
from registry import Registry, dispatch
from tests.tuner.frontends.onnx.networks import save
from tuner.planning.errors import error_of

CONVOLUTIONS = {
    "tiles": ("<pads = [1, 1, 1, 0]>", (16, 16, 3, 3)),
    "patches": ("<strides = [2, 1], dilations = [1, 2]>", (8, 16, 3, 2)),
    "pixels": ("<strides = [2, 2], pads = [1, 0, 0, 1]>", (8, 16, 1, 1)),
}


def uneven(shape, axis, seed):
    """A few channels are far larger than the rest, and far from 0."""
    x = np.moveaxis(np.random.default_rng(seed).standard_normal(shape, np.float32), axis, -1)
    x[..., 3], x[..., 9] = x[..., 3] + 60, x[..., 9] * 5
    return {"x": np.ascontiguousarray(np.moveaxis(x, -1, axis))}


def planned(path, precision, samples):
    model = tuner.load_onnx(path, max_error=0.5)
    with Registry(":memory:") as db, dispatch(db):
        db.commit_plan(model, {"*": precision}, samples=samples)
        return tuner.compile(model)


@pytest.mark.sampled
@pytest.mark.parametrize("form", CONVOLUTIONS)
def test_a_convolution_in_int16_is_near_and_keeps_its_images_apart(form, tmp_path):
    settings, shape = CONVOLUTIONS[form]
    text = f"net (float[2, 16, 9, 11] x) => (y) {{ y = Conv {settings} (x, w, b) }}"
    path = save(tmp_path / "net.onnx", text, weights={"w": shape, "b": shape[:1]})
    own, run = tuner.compile(tuner.load_onnx(path)), planned(path, "int16", None)
    x = uneven((2, 16, 9, 11), 1, seed=0)
    got = run(x)
    assert 0 < error_of(own(x), got) < 2e-3
    x["x"][0, 5, 1, 2] = np.nan
    spoiled = run(x)["y"]
    np.testing.assert_array_equal(spoiled[1], got["y"][1])
    assert np.isnan(spoiled[np.isnan(own(x)["y"])]).all() and np.isfinite(spoiled[0, :, -1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("form", CONVOLUTIONS)
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_a_convolution_takes_any_size(form, precision, tmp_path):
    settings, shape = CONVOLUTIONS[form]
    text = f"net (float[n, 16, h, w] x) => (y) {{ y = Conv {settings} (x, k) }}"
    path = save(tmp_path / "net.onnx", text, weights={"k": shape})
    samples = [uneven((1, 16, 8, 8), 1, seed) for seed in range(3)]
    own, run = tuner.compile(tuner.load_onnx(path)), planned(path, precision, samples)
    for size in ((1, 16, 3, 3), (3, 16, 13, 6)):
        x = uneven(size, 1, seed=4)
        assert 0 < error_of(own(x), run(x)) < {"int16": 3e-3, "int8": 3e-2}[precision]


@pytest.mark.sampled
@pytest.mark.parametrize("channels", [512, 96, 20])
def test_statistics_cut_the_error_of_bytes_and_rows_stay_apart(channels, tmp_path):
    text = f"net (float[40, {channels}] x) => (y) {{ y = MatMul (x, w) }}"
    path = save(tmp_path / "net.onnx", text, weights={"w": (channels, 24)})
    *samples, x = (uneven((40, channels), 1, seed) for seed in range(4))
    want = tuner.compile(tuner.load_onnx(path))(x)
    plain, run = planned(path, "int8", None), planned(path, "int8", samples)
    got = run(x)
    assert error_of(want, got) < 0.6 * error_of(want, plain(x))
    x["x"][0, 1] = np.inf
    np.testing.assert_array_equal(run(x)["y"][1:], got["y"][1:])
    assert not np.isfinite(run(x)["y"][0]).any()


@pytest.mark.parametrize("length", [70, pytest.param("n", marks=pytest.mark.slow)])
def test_attention_multiplies_queries_and_keys_in_int16_in_one_pass(length, tmp_path):
    operands = ", ".join(f"float[2, 3, {length}, 16] {name}" for name in "qkv")
    text = f"""net ({operands}, float[{length}, {length}] mask) => (y) {{
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul (q, t)
        m = Add (s, mask)
        p = Softmax (m)
        y = MatMul (p, v)
    }}"""
    path, rng = save(tmp_path / "net.onnx", text), np.random.default_rng(0)
    own, run = tuner.compile(tuner.load_onnx(path)), planned(path, "int16", None)
    x = {name: rng.standard_normal((2, 3, 70, 16), np.float32) for name in "qkv"}
    x["mask"] = np.triu(np.full((70, 70), -np.inf, np.float32), 1)
    assert 1e-5 < error_of(own(x), run(x)) < 1e-3
    assert "one_pass" in str(run.profile(x, runs=1)[-1].resolution.schedule.trace)
