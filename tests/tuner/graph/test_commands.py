"""`tune`, `bench` and `explain` on ONNX files."""

import json

import pytest

from tests.tuner.frontends.onnx.networks import save
from tuner.cli import main
from tuner.cli.inputs import read_tasks


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_DB", str(tmp_path / "schedules.db"))
    text = "net (float[n, 16] x) => (y) { a = MatMul (x, u)  y = MatMul (a, v) }"
    return str(save(tmp_path / "mlp.onnx", text, weights={"u": (16, 16), "v": (16, 16)}))


def test_tune_then_explain_then_bench(path, capsys):
    def run(*arguments):
        assert main([*arguments, path, "--dim", "n=8", "--json"]) == 0
        (only,) = json.loads(capsys.readouterr().out)
        return only

    tuned = run("tune", "--trials", "2", "-q")
    assert tuned["workload"] == "mlp:a[n=8]"
    assert run("explain")["record"]["id"] == tuned["best"]["id"]
    report = run("bench", "--rounds", "1")
    assert report["dims"] == {"n": 8}
    assert report["seconds"] > 0 < report["default_seconds"]
    served = [(layer["layer"], layer["kind"], layer["record"]) for layer in report["layers"]]
    assert served == [(name, "exact", tuned["best"]["id"]) for name in "ay"]
    assert main(["bench", path, "--dim", "n=8", "--rounds", "1"]) == 0
    assert "the speed of default schedules" in capsys.readouterr().out


def test_models_and_specs_share_a_sweep(path):
    tasks = read_tasks([path, "relu(f32[n])"], ["n=1,4"])
    shapes = [(task.workload.outputs[0].shape, task.weight) for task in tasks]
    assert shapes == [((1, 16), 2), ((4, 16), 2), ((1,), 1), ((4,), 1)]


@pytest.mark.parametrize("command", ["tune", "bench", "explain"])
def test_mistakes_are_one_message(command, path, tmp_path, capsys):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "mlp.onnx").read_bytes()[:500])
    for arguments, message in (
        ([path], "needs sizes for n, as in --dim n=1,8"),
        ([path, "--dim", "n=1", "--dim", "m=2"], "sizes are given for 'm'"),
        ([str(tmp_path / "cut.onnx")], "cut short"),
    ):
        assert main([command, *arguments]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "schedules.db").exists()
