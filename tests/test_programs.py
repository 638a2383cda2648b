"""Which skips become failures where every program is required."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = """
import pytest

def test_program(): pytest.skip("needs qemu")
def test_extra(): pytest.importorskip("no_such_extra")
@pytest.mark.skipif(True, reason="needs g++")
def test_marked(): pass
def test_hardware(): pytest.skip("this machine has a GPU")
@pytest.mark.skipif(True, reason="opt-in: set a variable")
def test_chosen(): pass
@pytest.mark.xfail
def test_known(): assert False
"""


@pytest.mark.parametrize(
    ("required", "summary"),
    [("", "6 skipped, 1 xfailed in"), ("1", "2 failed, 2 skipped, 1 xfailed, 2 errors in")],
)
def test_only_a_skip_that_installing_would_mend_fails(required, summary, tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_extra')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.programs", "-q"]
    settings = {"TUNEBOOK_REQUIRE_PROGRAMS": required, "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout
