"""What `bench` says of lossy models, and `tune` of work that it had no time for."""

import json

import numpy as np
import pytest

from registry import Registry
from tests.tuner.frontends.onnx.networks import save
from tuner.build.compiled import CompiledModel
from tuner.cli import main


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_DB", str(tmp_path / "schedules.db"))
    Registry(tmp_path / "schedules.db").close()
    text = """net (float[32, 64] x) => (y) {
        a = MatMul (x, u)  q = QuantizeLinear (a, step, zero)  b = DequantizeLinear (q, step, zero)
        y = MatMul (b, u)
    }"""
    u = np.random.default_rng(0).standard_normal((64, 64), "float32") / 8
    weights = {"u": u, "step": np.array(0.04, "float32"), "zero": np.array(128, "uint8")}
    return str(save(tmp_path / "rounded.onnx", text, weights=weights))


def test_each_lossy_speed_has_its_error_beside_it(path, capsys):
    assert main(["bench", path, "--rounds", "1", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    assert 1e-4 < report["error"] == pytest.approx(report["onnxruntime_error"], rel=0.2)
    assert main(["bench", path, "--rounds", "1"]) == 0
    assert f"error {report['onnxruntime_error']:.2%})" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_an_error_that_rounding_does_not_explain_fails(path, capsys, monkeypatch, factor):
    call = CompiledModel.__call__
    monkeypatch.setattr(CompiledModel, "__call__", lambda *x: {"y": call(*x)["y"] * factor})
    assert main(["bench", path, "--rounds", "1"]) == 1
    assert "where rounding explains" in capsys.readouterr().err


def test_tune_says_once_what_it_had_no_time_for(path, capsys):
    assert main(["tune", "relu(f32[n])", "--dim", "n=1,2,3", "--seconds", "0.001"]) == 1
    said = "".join(capsys.readouterr())
    assert said.count("ran out") == 1 and "3 of 3 workloads" in said
