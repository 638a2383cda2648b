"""`tune`, `bench`, `explain` and `compile` on ONNX files."""

import json
from pathlib import Path

import pytest

import tuner
from registry import Registry, dispatch
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx.networks import assert_right, floats, save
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


@pytest.mark.parametrize(
    "precision", ["int8", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bfloat16", "int4"))]
)
def test_every_command_takes_a_precision(precision, path, tmp_path, capsys):
    def run(*arguments):
        assert main([*arguments, path, "--dim", "n=8", "--precision", precision, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run("tune", "--trials", "1", "-q")
    assert {answer["kind"] for answer in run("explain")} == {"exact"}
    assert set(run("compile", "-o", str(tmp_path / "m.tunebook"))["schedules"]) == {"exact"}
    (report,) = run("bench", "--rounds", "1")
    assert 1e-4 < report["error"] < 0.3 and report["speedup_over_own_precision"] > 0
    assert main(["bench", path, "--dim", "n=8", "--rounds", "1", "--precision", precision]) == 0
    assert f"{report['error']:.2%} from" in capsys.readouterr().out


def test_a_precision_is_for_models(path, capsys):
    assert main(["explain", "relu(f32[4])", "--precision", "int8"]) == 2
    assert "A spec says its own" in capsys.readouterr().err
    assert main(["explain", path, "--dim", "n=1", "--precision", "fp8"]) != 0
    assert "'bfloat16', 'int8', 'int4'" in capsys.readouterr().err


def test_models_and_specs_share_a_sweep(path):
    tasks = read_tasks([path, "relu(f32[n])"], ["n=1,4"])
    shapes = [(task.workload.outputs[0].shape, task.weight) for task in tasks]
    assert shapes == [((1, 16), 2), ((4, 16), 2), ((1,), 1), ((4,), 1)]


@pytest.mark.parametrize("command", ["tune", "bench", "explain"])
def test_mistakes_are_one_message(command, path, tmp_path, capsys):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "mlp.onnx").read_bytes()[:500])
    for arguments, message in (
        ([path], "needs sizes for n, as in --dim n=1,8"),
        ([path, "--dim", "m=1"], "It has no dimension m"),
        ([path, "--dim", "n=1", "--dim", "m=2"], "sizes are given for 'm'"),
        ([str(tmp_path / "cut.onnx")], "cut short"),
    ):
        assert main([command, *arguments]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "schedules.db").exists()


def test_what_is_no_model_yet_or_any_more_is_told_the_way(path, tmp_path, capsys):
    tuner.compile(tuner.load_onnx(path, {"n": 1})).save(saved := str(tmp_path / "m.tunebook"))
    assert main(["bench", saved]) == 1
    assert "is a saved model" in capsys.readouterr().err
    function = tuner.tunable({"step": [1, 2]})(lambda x, step: x)
    for given, way in ((path, "load_onnx"), (Path(path), "load_onnx"), (function, "tunes itself")):
        for call in (tuner.compile, lambda x: tuner.tune([x], ":memory:", trials=1)):
            with pytest.raises(ArgumentError, match=way):
                call(given)
    with Registry(":memory:") as db, pytest.warns(UserWarning, match="nothing was compiled"):
        assert tuner.tune(dispatch(db), db, trials=1) == []


def test_bench_times_the_dynamic_model_unless_it_is_fixed(path, capsys):
    assert main(["db", "upgrade"]) == 0
    for option, dynamic, words in (("--dim", ["n"], "n dynamic"), ("--fix", [], "fixed sizes")):
        capsys.readouterr()
        assert main(["bench", path, option, "n=8", "--rounds", "1", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[0]["dynamic"] == dynamic
        assert main(["bench", path, option, "n=8", "--rounds", "1"]) == 0
        assert words in capsys.readouterr().out


def test_several_sizes_are_samples_of_the_dynamic_model_and_one_is_fixed(path):
    assert [task.workload.point for task in read_tasks([path], ["n=1,4"])] == [{"n": 1}, {"n": 4}]
    assert not hasattr(read_tasks([path], ["n=4"])[0].workload, "general")


def test_compile_saves_the_model_with_the_registrys_schedules(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["tune", path, "--dim", "n=8", "--trials", "2", "-q"]) == 0
    assert main(["compile", path]) == 0
    assert "mlp.tunebook" in capsys.readouterr().out
    x = floats(8, 16)
    assert_right(tuner.load("mlp.tunebook"), path, {"x": x[:5]})
    assert main(["compile", path, "-o", "mlp.tunebook", "--dim", "n=8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["dynamic"], report["schedules"]) == ([], {"exact": 1})
    assert {x.resolution.kind for x in tuner.load("mlp.tunebook").profile({"x": x})} == {"exact"}

    before = (tmp_path / "mlp.onnx").read_bytes()
    for arguments, status, words in (
        ([path, "-o", path], 2, "--force"),
        ([path, "--dim", "n=1,2"], 2, "one size"),
        ([path, "--dim", "m=1"], 1, "no dimension 'm'"),
        (["mlp.tunebook", "-o", "other"], 1, "cannot load"),
    ):
        assert main(["compile", *arguments]) == status
        assert words in capsys.readouterr().err
    assert (tmp_path / "mlp.onnx").read_bytes() == before


def test_explain_prints_the_graph_after_any_pass(path, capsys):
    def graph(*options):
        assert main(["explain", path, "--graph", *options]) == 0
        return capsys.readouterr().out

    assert "%0: f32[n,16] = MatMul(x, const.f32[16,16])" in graph()
    assert "f32[4,16]" in graph("--dim", "n=4")
    assert "precision='int8'" in graph("--precision", "int8")
    assert "int8" not in graph("--precision", "int8", "--after", "fold_constants")
    assert "sum(" in graph("--after", "partition")
    assert main(["explain", path, "--after", "nonsense"]) == 2
    assert "fold_constants" in capsys.readouterr().err


def test_output_picks_what_a_saved_model_computes(tmp_path):
    text = "net (float[n, 16] x) => (a, y) { a = MatMul (x, u)  y = MatMul (a, v) }"
    file = save(tmp_path / "two.onnx", text, weights={"u": (16, 16), "v": (16, 16)})
    options = "--output", "a", "-o", tmp_path / "a.tunebook"
    assert main(["compile", *map(str, (file, *options))]) == 0
    assert list(tuner.load(tmp_path / "a.tunebook")({"x": floats(3, 16)})) == ["a"]
