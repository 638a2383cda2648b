"""The examples in docs/tuning.md and the ready scripts run."""

import re
import runpy
import sys

import pytest

import tuner
from tests.tuner.search.processes import ROOT
from tuner.search.tasks import gather, sweep


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), names := {})
    with names["db"] as db:
        assert (len(db.workloads()), db.failures()) == (3, [])


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/tune_*.py")), ids=lambda p: p.stem)
def test_a_ready_script_defines_its_layers_and_tunes_the_smallest(script, tmp_path, monkeypatch):
    tune, results = tuner.tune, []

    def smallest_only(layers, db, *, dims, **options):
        tasks = sweep(gather(layers, "cpu"), dims)
        assert len({task.workload for task in tasks}) == len(tasks) >= 20
        results.extend(tune(min(tasks, key=lambda task: task.workload.flops), db, **options))
        return results

    monkeypatch.setattr(tuner, "tune", smallest_only)
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "a.db"), "1"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script))
    assert (stop.value.code, results[0].trials) == (False, 1)
