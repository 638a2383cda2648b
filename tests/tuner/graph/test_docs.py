"""The examples in the pages on models run, and their reference is true of the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from onnx import defs

import tuner
from tests.tuner.frontends.onnx.networks import residual
from tests.tuner.graph.decoders import decoder, merged_decoder
from tuner.frontends.onnx.operators import supported

ROOT = Path(__file__).parents[3]
REFERENCE = (ROOT / "docs/reference/models.md").read_text("utf-8")


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def named_after(words):
    """The names in the rest of the reference's paragraph that has these words."""
    return set(re.findall(r"`(\w+)`", REFERENCE.split(words)[1].split("\n\n")[0]))


def test_the_page_on_models_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    exec("\n".join(examples("models.md")), names := {})
    assert names["logits"].shape == (4, 5)
    assert "exact" in capsys.readouterr().out


def test_the_examples_of_precision_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    first, *others = examples("plans.md")
    untuned = [first.partition("db = ")[0], *(x for x in others if "db" not in x)]
    exec("\n".join(untuned), names := {})
    assert names["small"].shape == (4, 5)
    assert "kernel" in names


@pytest.mark.slow
def test_the_page_on_plans_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    residual(tmp_path / "model.onnx")
    exec("\n".join(examples("plans.md")).replace("seconds=180", "trials=1"), {})
    assert capsys.readouterr().out.startswith("exact")


def test_the_page_on_serving_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    (tmp_path / "decoder_model_merged.onnx").write_bytes(merged_decoder().SerializeToString())
    exec("\n".join(examples("serving.md")), names := {})
    assert (names["logits"].shape, len(names["tokens"])) == ((3, 1, 50), 8)


def test_the_page_on_kernels_runs():
    exec("\n".join(examples("runtime.md")), names := {})
    assert names["y"].tolist() == [[32] * 16] * 20


def test_the_reference_names_the_operators_that_are_missing_or_extra():
    standard = (x for x in defs.get_all_schemas() if not x.domain)
    bare = {x.name for x in standard if not (x.has_function or x.has_context_dependent_function)}
    on_strings = {x for x in bare if re.match("String|Regex|TfIdf", x)}
    assert named_after("operators load except") == bare - on_strings - set(supported())
    extra = {f"com.microsoft.{name}" for name in named_after("these load:")}
    assert extra == {name for name in supported() if "." in name}


@pytest.mark.parametrize("name", ["load_onnx", "compile", "load", "InferenceSession"])
def test_the_reference_has_the_signature(name):
    signature = inspect.signature(getattr(tuner, name))
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    assert f"`{name}{inspect.Signature(bare)}`".replace("'", '"') in REFERENCE


def test_the_reference_names_every_function_of_the_c_header():
    header = (ROOT / "tuner/backends/cpu/c/runtime/model.h").read_text()
    functions = set(re.findall(r"(tunebook_\w+)\(", header))
    assert set(re.findall(r"`(tunebook_\w+)`", REFERENCE)) == functions


def test_the_recipe_for_an_operator_runs():
    page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "2.5" in subprocess.check_output([sys.executable, "-c", example], text=True)
