"""Measuring and tuning for CUDA. `test_runtime.py` runs these against the stand-in driver."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import tuner
from registry import Registry, Target, Workload, dispatch
from registry.errors import TargetError
from registry.rules.space import default_schedule, derive
from tests.tuner.backends.cuda.standin import faulty_worker
from tests.tuner.backends.cuda.standin.driver import KERNEL_SECONDS
from tuner.cli.app import app
from tuner.measure.measurer import Measurer
from tuner.reference.samples import sample_inputs

DENSE = "relu(dense(f32[9,20], const.f32[12,20]))"


def command(*words):
    result = CliRunner().invoke(app, [str(word) for word in words])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


def test_tune_store_dispatch_and_run(tmp_path):
    path, workload = tmp_path / "gpu.db", Workload.parse(DENSE)
    command("tune", DENSE, "--target", "cuda", "--trials", 6, "--db", path)
    x, w = sample_inputs(workload)
    with Registry(path, readonly=True) as db, dispatch(db):
        assert db.best(workload, "cuda").seconds == pytest.approx(KERNEL_SECONDS, rel=0.1)
        kernel = tuner.compile(workload, "cuda", constants={workload.inputs[1].name: w})
        # Nothing that was timed here counts for a real GPU.
        assert {str(record.target) for record in db.records()} == {str(Target.parse("cuda"))}
        assert tuner.compile(workload, "cuda -arch=sm_90").resolution.kind == "default"
    assert kernel.resolution.kind == "exact"
    np.testing.assert_allclose(kernel(x), np.maximum(x @ w.T, 0), atol=1e-5)

    (standing,) = command("bench", DENSE, "--target", "cuda", "--db", path, "--json")
    assert (standing["kind"], standing["numpy_seconds"]) == ("exact", None)
    assert standing["seconds"] == pytest.approx(KERNEL_SECONDS, rel=0.1)
    assert {verdict["status"] for verdict in command("verify", "--db", path, "--json")} == {"ok"}


def test_the_stand_in_is_not_measured_as_a_real_gpu():
    with pytest.raises(TargetError, match="would not be those of 'cuda -arch=sm_90'"):
        Measurer("cuda -arch=sm_90")
    with pytest.raises(TargetError, match=r"would not be those of .*-model=other"):
        Measurer("cuda -arch=sm_90-emulated -model=other")


def test_a_sticky_error_costs_one_trial_and_a_worker(monkeypatch):
    monkeypatch.setattr(Measurer, "worker_module", faulty_worker.__name__)
    workload = Workload.parse("relu(f32[512])")
    (name,) = (n for n in default_schedule(workload, "cuda").choices if n.endswith("block_size"))
    sizes = (128, faulty_worker.ILLEGAL, faulty_worker.IDLE, 256)
    first, *others = (derive(workload, "cuda", {name: size}) for size in sizes)
    with Measurer("cuda") as measurer:
        crashed, wrong, right = measurer.measure(others, incumbent=first)
    assert (crashed.status, wrong.status, right.status) == ("crash", "wrong", "ok")
    assert "illegal memory access" in crashed.error
    assert right.ratio == pytest.approx(1, abs=0.01)
