"""The examples of users' own kernels, each in processes of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output(name, *arguments, **variables):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(
        command, env=os.environ | variables, text=True, stdout=subprocess.PIPE, check=True
    ).stdout


def test_a_numba_kernel_is_tuned_in_one_process_and_served_in_another(tmp_path):
    pytest.importorskip("numba", reason="Numba comes with the bench extra")
    first, second = (output("tunable_numba.py", tmp_path / "a.db") for _ in range(2))
    assert first.startswith("12 new trials") and second.startswith("0 new trials")
    assert "exact: record" in second and first.splitlines()[1:] == second.splitlines()[1:]


@pytest.mark.slow
def test_a_triton_kernel_that_writes_in_place_runs_under_the_interpreter(tmp_path):
    if not all(map(importlib.util.find_spec, ("triton", "torch"))):
        pytest.skip("Triton comes with the bench extra")
    assert "exact: record" in output("tunable_triton.py", tmp_path / "a.db", TRITON_INTERPRET="1")
