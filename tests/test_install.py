"""The wheel holds all that is needed: it runs the API's example with no checkout or compiler."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = Path(__file__).with_name("api_example.py")


def test_the_wheel_runs_the_example_outside_the_checkout_without_a_compiler(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("tunebook-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    (info,) = site.glob("tunebook-*.dist-info")
    assert {path.name for path in site.iterdir()} == {"registry", "tuner", info.name}
    assert "tunebook = tuner.cli:main" in (info / "entry_points.txt").read_text()

    # An interpreter of its own, since this one finds the checkout through an editable install.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    paths = [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    environment = {**os.environ, "PATH": "", "PYTHONPATH": os.pathsep.join(paths)}
    (tmp_path / "example.py").write_text(EXAMPLE.read_text())

    def python(*arguments):
        command = [tmp_path / "env/bin/python", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert python("example.py").split() == ["exact", "manual"]
    assert "ffn" in python("-m", "tuner", "list", "--db", "schedules.db")
    assert python("-c", "import tuner; print(tuner.__file__)").startswith(str(site))
