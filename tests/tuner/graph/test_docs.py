"""The example in docs/models.md runs, and its list of operators is the importer's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tuner.frontends.onnx.networks import residual
from tests.tuner.graph.decoders import decoder, merged_decoder
from tuner.frontends.onnx.operators import supported

MANUAL = (Path(__file__).parents[3] / "docs/models.md").read_text()


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), names := {})
    assert names["logits"].shape == (4, 5)
    assert "exact" in capsys.readouterr().out


def test_the_page_on_precision_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    page = (Path(__file__).parents[3] / "docs/precision.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert 0 < float(capsys.readouterr().out) < 0.05


@pytest.mark.slow
def test_the_page_on_plans_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    page = (
        (Path(__file__).parents[3] / "docs/plans.md").read_text().replace("seconds=180", "trials=1")
    )
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("exact")


def test_every_operator_is_listed():
    table = MANUAL.split("| Group | Operators |")[1].split("\n\n")[0]
    standard, _, own = table.partition("| In `com.microsoft` |")
    listed = re.findall(r"`(\w+)`", standard)
    listed += [f"com.microsoft.{name}" for name in re.findall(r"`(\w+)`", own)]
    assert sorted(listed) == supported()


def test_the_page_on_serving_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    (tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    (tmp_path / "decoder_model_merged.onnx").write_bytes(merged_decoder().SerializeToString())
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert (names["logits"].shape, len(names["tokens"])) == ((3, 1, 50), 8)


def test_the_recipe_for_an_operator_runs():
    page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "2.5" in subprocess.check_output([sys.executable, "-c", example], text=True)
