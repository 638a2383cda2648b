"""Bad files and bad inputs each get an error that names the cause."""

import contextlib
import os
import random

import numpy as np
import pytest

import tuner
from registry import TunebookError
from registry.errors import FallbackWarning
from tests.tuner.frontends.onnx.networks import encoder, floats, residual, save, sentence
from tuner.graph.operators.base import IN_ONNX


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tuner.compile(tuner.load_onnx(encoder(tmp_path_factory.mktemp("bert") / "bert.onnx")))


def test_a_file_cut_anywhere(tmp_path):
    whole = residual(tmp_path / "m.onnx").read_bytes()
    for length in (*range(1, 40), *range(40, len(whole), 997), *range(len(whole) - 12, len(whole))):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(TunebookError, match=r"cut\.onnx.*(cut short|not an ONNX model)"):
            tuner.load_onnx(tmp_path / "cut.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_another_kind_of_file(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(TunebookError, match=message):
        tuner.load_onnx(tmp_path / "m.onnx")


def test_no_file(tmp_path):
    for path, message in ((tmp_path / "m.onnx", "no such file"), (tmp_path, "not a file")):
        with pytest.raises(TunebookError, match=message):
            tuner.load_onnx(path)


def test_damaged_bytes_load_or_are_refused(tmp_path):
    whole, rng, refused = residual(tmp_path / "m.onnx").read_bytes(), random.Random(0), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.choice([rng.randrange(700), -rng.randrange(1, 120)])] = rng.randrange(256)
        (tmp_path / "bad.onnx").write_bytes(data)
        refused += 1
        with contextlib.suppress(TunebookError):
            tuner.load_onnx(tmp_path / "bad.onnx")
            refused -= 1
    assert refused > 20


def test_external_data_that_is_cut_missing_or_elsewhere(tmp_path):
    path = residual(tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-10])
    with pytest.raises(TunebookError, match=r"weights\.bin' is cut short"):
        tuner.load_onnx(path)
    data.unlink()
    with pytest.raises(TunebookError, match=r"weights\.bin' is missing"):
        tuner.load_onnx(path)
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(TunebookError, match="outside the model's folder"):
        tuner.load_onnx(path)


def test_a_file_that_changes_before_compile(tmp_path):
    path = residual(tmp_path / "m.onnx")
    model = tuner.load_onnx(path, {"batch": 2})
    path.write_bytes(b"")
    with pytest.raises(TunebookError, match="has changed since it was loaded"):
        tuner.compile(model)


def test_everything_unsupported_is_listed_at_once(tmp_path):
    text = """net (float[4, 4] x, string[4] wide) => (y, z, w) {
        d = Det (x)
        r = Relu (d)
        y = vendor.Other (r)
        z = vendor.Fancy (x)
        w = Neg (wide)
    }"""
    with pytest.raises(TunebookError) as caught:
        tuner.load_onnx(save(tmp_path / "m.onnx", text))
    for name in ("Det", "vendor.Other", "vendor.Fancy", "string"):
        assert name in str(caught.value)
    assert "Relu" not in str(caught.value)


def test_an_old_opset(tmp_path):
    path = save(tmp_path / "m.onnx", "net (float[4] x) => (y) { y = Relu (x) }", opset=6)
    with pytest.raises(TunebookError, match="opset 6, and the oldest supported is 7"):
        tuner.load_onnx(path)


def test_wrong_dims(tmp_path):
    path = residual(tmp_path / "m.onnx")
    for dims, message in (({"n": 1}, "It has: batch"), ({"batch": [1, 8]}, "one whole number")):
        with pytest.raises(TunebookError, match=message):
            tuner.load_onnx(path, dims)


def test_what_needs_fixed_sizes_says_so_and_then_loads(tmp_path):
    text = """net (float[1, 1, n] x) => (y) {
        y = MaxPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_UPPER"> (x)
    }"""
    path = save(tmp_path / "m.onnx", text)
    with pytest.raises(TunebookError, match=r"dims=\{'n': 1\}"):
        tuner.load_onnx(path)
    assert tuner.load_onnx(path, {"n": 5}).outputs["y"].shape == (1, 1, 3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (floats(2, 3), "dict of named inputs"),
        ({"ids": sentence(2, 3)["ids"]}, "input 'mask' is missing"),
        ({**sentence(2, 3), "types": 0}, "there is no input 'types'"),
        ({**sentence(2, 3), "ids": floats(2, 3)}, "'ids' must have dtype int64, not float32"),
        ({**sentence(2, 3), "ids": np.zeros(3, "int64")}, r"'ids' must have shape \[batch, length"),
        ({**sentence(2, 3), "ids": np.zeros((2, 4), "int64")}, "'mask' must .* length = 4"),
        ({**sentence(2, 3), "ids": np.full((2, 3), 30)}, "layer 'x'.*out of range"),
        (sentence(2, 21), "cannot run with batch = 2, length = 21"),
    ],
)
def test_a_wrong_input(inputs, message, run):
    with pytest.raises(TunebookError, match=message):
        run(inputs)
    assert run(sentence(2, 3))["y"].shape == (2, 3, 16)


def test_a_circle_of_nodes(tmp_path):
    text = "net (float[4] x) => (y) { y = Add (x, z)  z = Relu (y) }"
    with pytest.raises(TunebookError, match="depends on itself"):
        tuner.load_onnx(save(tmp_path / "m.onnx", text))


def test_a_file_that_is_overwritten_with_its_old_time(tmp_path):
    path = residual(tmp_path / "m.onnx")
    model, status = tuner.load_onnx(path, {"batch": 2}), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # A file system's clock is coarse.
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(TunebookError, match="has changed since it was loaded"):
        tuner.compile(model)


def test_onnx_runtime_does_not_follow_changes_to_external_data(tmp_path, monkeypatch):
    monkeypatch.delitem(IN_ONNX, "Acos")
    text = """net (float[n, 64] x, float[n, 64] other) => (y) {
        a = MatMul (x, w)  b = Add (a, bias)  y = Acos (b) }"""
    weights = {"w": floats(64, 64) / 100, "bias": floats(1100, 1, 1) / 100}
    options = {"save_as_external_data": True, "location": "weights.bin"}
    path = save(tmp_path / "m.onnx", text, weights=weights, **options)
    run = tuner.compile(tuner.load_onnx(path, fallback=True))
    feeds = {"x": floats(2, 64), "other": floats(0, 64)}
    with pytest.warns(FallbackWarning, match="runs all of a call"):
        first = run(feeds)["y"]
    np.testing.assert_allclose(first, np.arccos(feeds["x"] @ weights["w"] + weights["bias"]), 1e-5)
    with open(tmp_path / "weights.bin", "r+b") as data:
        data.write(bytes((tmp_path / "weights.bin").stat().st_size))
    np.testing.assert_array_equal(run(feeds)["y"], first)
