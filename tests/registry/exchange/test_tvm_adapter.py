"""The real TVM tunes into a registry, and a second process compiles from it.

That test runs only if `TUNEBOOK_TVM_PYTHON` names an interpreter with TVM, SQLAlchemy and Alembic.
It should have no PyTorch, which each of TVM's workers would import.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from registry.errors import RegistryError
from registry.exchange import tvm_database
from registry.store import Registry
from tests.registry.store.support import ROOT

TVM_PYTHON = os.environ.get("TUNEBOOK_TVM_PYTHON")


def test_without_tvm_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(RegistryError, match=r"tunebook\[tvm\]"):
        tvm_database(Registry(":memory:"), "llvm")


@pytest.mark.skipif(not TVM_PYTHON, reason="opt-in: set TUNEBOOK_TVM_PYTHON to a Python with TVM")
def test_real_tvm_tunes_and_then_compiles(tmp_path):
    path = tmp_path / "registry.db"

    def run(step):
        command = [TVM_PYTHON, Path(__file__).with_name("tvm_session.py"), step, path]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    assert run("tune") == {"records": 4}
    seen = run("compile")
    assert seen.pop("error") < 1e-4
    assert seen.pop("steps") > 5
    with Registry(path, readonly=True) as db:
        assert seen.pop("top") == [record.seconds for record in db.find(top=2)]
    assert seen == {
        "export_gives_the_same": True,
        "other_size": False,
        "other_target": False,
        "records_of_other_target": 0,
    }
