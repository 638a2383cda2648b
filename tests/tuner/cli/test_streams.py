"""The command in a process of its own, with awkward locales and outputs."""

import json
import os
import subprocess
import sys

import pytest

from registry import Registry
from tests.registry.store.support import AVX2, ROOT, dense, tiled

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PROGRAM = [sys.executable, "-c", "import sys; from tuner.cli import main; sys.exit(main())"]
NAME = "形é"


@pytest.fixture
def run(tmp_path):
    with Registry(tmp_path / "tunebook.db") as db:
        db.commit(tiled(4, dense(name=NAME)), seconds=2e-6)
    unset = "PYTHONIOENCODING", "PYTHONUNBUFFERED", "TUNEBOOK_DB"
    env = {key: value for key, value in os.environ.items() if key not in unset}
    env |= {"PYTHONPATH": str(ROOT), **ASCII}

    def run(*arguments, stdout=subprocess.PIPE, through=()):
        command = [*through, *PROGRAM, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=env, stdout=stdout, stderr=subprocess.PIPE, encoding="ascii"
        )

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["list"], r"\u5f62\u00e9"),
        (["show", dense().spec], "2.00 us"),
        (["explain", dense(65).spec, "--target", AVX2], r"\u5f62\u00e9"),
        (["tune", "f32[8] + f32[8]", "--trials", "1"], "1.00x"),
        (["report", "-o", "-"], "</html>"),
    ],
)
@pytest.mark.sampled
def test_an_ascii_locale_gets_look_alikes_and_escapes(run, arguments, expected):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


def test_json_loses_nothing_in_an_ascii_locale(run):
    assert json.loads(run("list", "--json").stdout)[0]["workload"] == NAME


@pytest.mark.parametrize("command", ["--help", "list", "list --json", "report -o -", "export -o -"])
@pytest.mark.sampled
def test_a_closed_pipe_ends_the_command_in_silence(run, command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = run(*command.split(), stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this machine has no /dev/full")
@pytest.mark.parametrize("command", ["list --json", "report -o -"])
def test_a_full_disk_is_one_message(run, command):
    with open("/dev/full", "wb") as full:
        done = run(*command.split(), stdout=full)
    assert done.returncode == 1
    assert done.stderr == "error: cannot write the output: No space left on device\n"


def test_an_error_is_still_reported_without_standard_output(run):
    done = run("show", "absent", through=["sh", "-c", 'exec "$@" >&-', "sh"])
    assert done.returncode == 1
    assert done.stderr.startswith("error: nothing in tunebook.db matches")
