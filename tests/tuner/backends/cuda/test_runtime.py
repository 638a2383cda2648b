"""The CUDA run time: with no driver at all, and through real pycuda on the stand-in driver."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tuner
from registry import Registry, Workload
from registry.errors import TargetError
from registry.target.gpu import local_gpu
from tests.tuner.backends.cuda import standin
from tests.tuner.backends.cuda.proof import require_compilers
from tuner.backends.cuda import codegen
from tuner.kernel import code

SM_90 = "cuda -arch=sm_90"
ADD = "f32[40] + f32[40]"


@pytest.fixture
def no_gpu():
    require_compilers()
    try:
        local_gpu()
    except TargetError:
        return
    pytest.skip("this machine has a GPU")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if lacking := standin.missing():
        pytest.skip(f"the stand-in driver needs {', '.join(lacking)}; scripts/test installs pycuda")
    return standin.environment(tmp_path_factory.mktemp("standin"))


def run(command, environment, status=0, **options):
    done = subprocess.run(command, env=environment, text=True, capture_output=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_without_a_gpu_a_kernel_has_code_and_says_what_is_missing(no_gpu):
    kernel = tuner.compile(ADD, SM_90)
    assert "__global__" in kernel.source
    assert kernel.cubin.startswith(b"\x7fELF")
    assert ".target sm_90" in kernel.assembly
    assert SM_90 in repr(kernel)
    with pytest.raises(TargetError, match=r"no NVIDIA driver.*install one|no usable GPU"):
        kernel(np.ones(40, "float32"), np.ones(40, "float32"))


def test_without_a_gpu_tuning_says_what_is_missing_and_stores_nothing(no_gpu, tmp_path):
    with Registry(tmp_path / "gpu.db") as db:
        (result,) = tuner.tune(ADD, db, target=SM_90, trials=2)
        assert "NVIDIA driver" in result.error
        assert not db.records()


def test_cubins_come_from_the_disk_cache(empty_cache, monkeypatch):
    require_compilers()
    monkeypatch.setattr("tuner.runtime.cache._edited_since_start", lambda: False)
    first = tuner.compile(ADD, SM_90)
    assert tuner.compile(ADD, "cuda -arch=sm_80").cubin != first.cubin
    monkeypatch.delattr(codegen, "generate")
    code._cached.cache_clear()
    again = tuner.compile(ADD, SM_90)
    assert (again.source, again.cubin) == (first.source, first.cubin)


def test_without_a_gpu_a_dynamic_kernel_has_code(no_gpu):
    kernel = tuner.compile(Workload.parse("relu(f32[n,8])"), SM_90)
    assert "const long long n_0" in kernel.source
    assert kernel.at(n=5).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "cases", ["calls", "models", "tuning", pytest.param("sessions", marks=pytest.mark.slow)]
)
@pytest.mark.sampled
def test_through_pycuda(environment, cases):
    """In a process of its own, since a driver cannot be unloaded."""
    path = standin.HERE / f"cases_{cases}.py"
    output = run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path], environment
    )
    assert " passed" in output
    assert "PyCUDA" not in output  # It warns of what it could not free.


def test_a_driver_without_a_device_is_explained(environment):
    command = [sys.executable, "-m", "tuner", "bench", ADD, "--target", SM_90]
    output = run(command, environment | {"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "check nvidia-smi and CUDA_VISIBLE_DEVICES" in output


def test_the_manual_s_examples_run(environment, tmp_path):
    page = (standin.ROOT / "docs" / "gpu.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "exact" in run([sys.executable, "-c", program], environment, cwd=tmp_path)


@pytest.mark.slow
def test_gpu_check_runs_to_the_end(environment, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [standin.ROOT / "scripts" / "gpu-check", "--stand-in", "--tiny", "--out", tmp_path]
    output = run(command, os.environ | {"PATH": path})
    for expected in ("its times are made up", "pycuda: right", "Winograd", "All checks passed"):
        assert expected in output
    assert "Aim" not in output
    assert (tmp_path / "results.txt").read_text() in output
    with Registry(tmp_path / "gpu.db", readonly=True) as db:
        assert len({record.workload_hash for record in db.records()}) == 3


@pytest.mark.slow
def test_gpu_check_goes_on_after_a_part_that_fails(environment, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    changed = environment | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{environment['PYTHONPATH']}"}
    command = [sys.executable, "-m", "scripts.gpu.check", "--tiny", "--out", tmp_path, "--parts"]
    output = run([*command, "models", "calls"], changed, status=1)
    assert "FAILED with the status -6" in output and "What a call costs" in output
    assert "FAILED: models," in output
    assert "ran out of time" in run([*command, "blocks", "--seconds", "0"], environment, status=1)
