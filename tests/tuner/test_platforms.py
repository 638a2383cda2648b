"""Other systems, other builds of Python, and other libraries' habits."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tuner
from registry import Registry, Schedule, Workload
from registry.errors import ArgumentError

# Only tunebook is deceived: its dependencies do have builds for those systems.
ELSEWHERE = """
    import os, sys
    import alembic.command, llvmlite.binding, numpy, rich.console, sqlalchemy, typer
    import multiprocessing.connection, platformdirs
    import ctypes.util, secrets, subprocess, tempfile, uuid
    sys.platform = sys.argv[1]
    for name in ("sched_getaffinity", "sched_setaffinity", "memfd_create", "register_at_fork",
                 "fork", "sysconf", "getuid", "geteuid", "O_NOFOLLOW", "O_CLOEXEC"):
        vars(os).pop(name, None)
    sys.modules.update(fcntl=None, resource=None, pwd=None)

    import registry, tuner
    from registry.errors import TargetError

    with registry.Registry(sys.argv[2]) as db:
        print(db.records()[0].schedule.workload.name)
        for call in (tuner.compile, lambda spec: tuner.tune(spec, db)):
            try:
                call("relu(f32[8])")
            except TargetError as error:
                print(error)
"""


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(("system", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_other_systems_read_a_registry_and_refuse_to_compile(tmp_path, system, name):
    with Registry(tmp_path / "records.db") as db:
        db.commit(Schedule(Workload.parse("exp(f32[8])", name="stored")), seconds=1.0)
    stored, *errors = python(ELSEWHERE, system, tmp_path / "records.db")
    assert stored == "stored"
    assert [f"only on Linux, and this is {name}" in error for error in errors] == [True, True]


def test_tuning_needs_no_memfd_create(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    monkeypatch.syspath_prepend(tmp_path)  # Workers inherit the path.
    monkeypatch.delattr(os, "memfd_create", raising=False)
    (result,) = tuner.tune("relu(f32[8])", ":memory:", trials=1, progress=False)
    assert result.best.status == "ok"


def test_the_cost_model_leaves_the_process_its_cores():
    code = """
        import os
        import numpy as np
        from tuner.search.learning.cost_model import Trees

        print(os.sched_getaffinity(0))
        rows = np.random.default_rng(0).random((64, 4), "float32")
        Trees(rows, rows[:, 0], np.ones(64), 2, 4)(rows)
        print(os.sched_getaffinity(0))
    """
    before, after = python(code, OMP_PROC_BIND="true")
    assert before == after


class OldTensor:
    """A producer of DLPack before 1.0, which knows no versions and no read-only flag."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Tensor(OldTensor):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_an_old_dlpack_tensor_can_be_written_and_a_read_only_one_cannot():
    kernel, x = tuner.compile("f32[4] + 1"), np.arange(4, dtype="float32")
    for out in (np.zeros(4, "float32"), np.zeros(8, "float32")[::2]):
        kernel(OldTensor(x), out=OldTensor(out))
        assert out.tolist() == [1, 2, 3, 4]
    out.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        kernel(x, out=Tensor(out))
