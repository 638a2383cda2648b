"""Models that are built for a CPU that this machine is not, and files for several."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import tuner
from registry import Registry, Target, dispatch
from registry.errors import ArgumentError, TargetError
from tests.tuner.frontends.onnx import networks
from tuner.build.loading import RebuildWarning
from tuner.runtime import jit

FOREIGN = "cpu -mcpu=" + ("neoverse-v1" if Target.host().machine == "x86_64" else "icelake-server")
INPUTS = {"x": networks.floats(3, 64)}


@pytest.fixture
def path(tmp_path):
    text = "net (float[3, 64] x) => (y) { y = MatMul(x, w) }"
    return networks.save(tmp_path / "net.onnx", text, weights={"w": (64, 48)})


def test_it_takes_that_cpus_records_and_is_saved_but_not_called(path, tmp_path):
    model = tuner.load_onnx(path)
    with Registry(":memory:") as db:
        db.commit_manual(model.tasks[0].workload, lambda *_: True, target=FOREIGN)
        with dispatch(db, on_miss="error"):
            run = tuner.compile(model, FOREIGN)
    with pytest.raises(TargetError, match=r"cannot run here: this machine lacks the \w+ architec"):
        run(INPUTS)
    run.save(saved := tmp_path / "net.tunebook")
    with pytest.warns(RebuildWarning, match="lacks the"):
        networks.assert_right(tuner.load(saved), path, INPUTS)


def test_loading_picks_what_runs_best_here(path, tmp_path):
    model, plainest = tuner.load_onnx(path), jit.PLAINEST[Target.host().machine]
    foreign, plain, own = (tuner.compile(model, x) for x in (FOREIGN, plainest, "cpu"))
    for also, chosen in (([plain], plainest), ([plain, own], Target.host())):
        foreign.save(saved := tmp_path / "net.tunebook", also=also)
        run = tuner.load(saved)
        assert run.target == chosen
        networks.assert_right(run, path, INPUTS)
    with pytest.raises(ArgumentError, match="two of these have the same"):
        own.save(saved, also=[own])


@pytest.mark.parametrize("precision", [None, "int16", "bfloat16", "int8", "int4"])
def test_weights_are_packed_as_that_cpu_would_pack_them(path, precision, monkeypatch):
    """This machine plays the other one, and a plainer CPU's code packs for it."""
    model, here = tuner.load_onnx(path, precision=precision), Target.host()
    theirs = tuner.compile(model, here).executor.held
    builder = dataclasses.replace(jit.PLAINEST[here.machine], threads=here.threads)
    monkeypatch.setattr(Target, "host", lambda: builder)
    monkeypatch.setattr(jit, "can_run", lambda target: target == builder)
    ours = tuner.compile(model, here).executor
    assert any(code.program.packer for each in ours.codes for code in each)
    assert ours.held.keys() == theirs.keys()
    for key, array in theirs.items():
        np.testing.assert_array_equal(ours.held[key].view("uint8"), array.view("uint8"))


def test_the_gaps_in_packed_weights_hold_nothing_of_the_process(tmp_path, monkeypatch):
    text = "net (float[3, 64] x) => (y) { y = MatMul(x, w) }"
    path = networks.save(tmp_path / "m.onnx", text, weights={"w": np.ones((64, 43), "float32")})
    empty = np.empty

    def used_before(*args, **options):
        block = empty(*args, **options)
        if block.dtype == np.uint8:
            block[...] = 0x53
        return block

    monkeypatch.setattr(np, "empty", used_before)
    (packed,) = tuner.compile(tuner.load_onnx(path)).executor.held.values()
    assert np.unique(packed.view("float32")).tolist() == [0, 1]


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "net (float[4, 3, 8, 8] image) => (logits) { logits = MatMul(image, w) }"
    networks.save(tmp_path / "model.onnx", text, weights={"w": (8, 5)})
    page = (Path(__file__).parents[3] / "docs" / "deploying.md").read_text("utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert names["logits"].shape == (4, 3, 8, 5)
