"""`tunebook tune` over many workloads: its input, its exit status, and being killed."""

import json
import signal
import subprocess
import sys

import pytest

from registry import Registry
from tests.tuner.search.processes import ENVIRONMENT, alive, children, eventually
from tuner.cli.app import run
from tuner.search.fingerprint import fingerprint

CLEAN = "rows: relu(f32[n,8])\nexp(f32[5])\n"


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEBOOK_DB", raising=False)
    return lambda *arguments: (run(["tune", *arguments]), *capsys.readouterr())


def test_specs_files_and_sweeps_mix_and_a_file_means_the_same_however_saved(tune, tmp_path):
    arguments = "a.txt", "sum(f32[n])", "--dim", "n=2,3", "--trials", "1", "--json"
    (tmp_path / "a.txt").write_text(CLEAN)
    status, out, log = tune(*arguments)
    first = json.loads(out)
    names = ["rows[n=2]", "rows[n=3]", "exp(f32[5])", "sum(f32[2])", "sum(f32[3])"]
    assert (status, [row["workload"] for row in first]) == (0, names)
    assert "] rows[n=3]: 1/1 trials, best " in log
    assert "\x1b" not in log

    saved = CLEAN.replace("\n", "\t# it's fine\r\n\r\n").replace("f32", "float32")
    (tmp_path / "a.txt").write_bytes(saved.encode("utf-16"))
    status, out, _ = tune(*arguments)
    assert (status, json.loads(out)) == (0, [{**row, "new_trials": 0} for row in first])


def test_one_failure_sets_the_status_and_stops_nothing_else(tune):
    status, out, log = tune("huge: exp(f32[1000000,1000000])", "exp(f32[5])", "--trials", "1")
    assert (status, "failed" in out) == (1, True)
    assert "error: huge: measuring it needs at least" in log
    with Registry("tunebook.db") as db:
        assert db.best("exp(f32[5])")


@pytest.mark.parametrize(
    ("text", "options", "causes"),
    [
        ("exp(f32[2])\nrleu(f32[2])\n\nexp(f23[2])", [], ["a.txt:2: ", "'relu'", "a.txt:4: "]),
        ("exp(f32[2])\nexp(f32[m])", [], ["a.txt:2: ", "needs sizes for m"]),
        ("\nexp(f32[n,1000000])", ["--dim", "n=1,9999999"], ["a.txt:2: ", "n=9999999"]),
        ("exp(f32[2])", ["--dim", "n=1"], ["no workload has that dimension"]),
        ("# nothing", [], ["no workload in a.txt"]),
        ("exp(f32[2]" + " + 1" * 2000 + ")", [], ["a.txt:1: ", "at most 4096 characters"]),
        ("exp(" * 99 + "f32[2]" + ")" * 99, [], ["a.txt:1: ", "at most 64 deep"]),
        ("exp(f32[2])\n" * 100_001, [], ["over 100,000 workloads"]),
        (
            "exp(f32[a,b,c])",
            [f"--dim={name}={','.join(map(str, range(100)))}" for name in "abc"],
            ["1,000,001 tasks, and the limit is 100,000"],
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_whole_input_is_checked_first(tune, tmp_path, text, options, causes):
    (tmp_path / "a.txt").write_text(text)
    status, out, log = tune("exp(f32[5])" if "exp" in text else "a.txt", "a.txt", *options)
    assert (status, out) == (1, "")
    assert all(cause in log for cause in causes), log
    assert not (tmp_path / "tunebook.db").exists()


@pytest.mark.parametrize("option", ["--dim=n", "--dim=n=1,x", "--trials=0", "--seconds=-1"])
def test_wrong_usage_has_status_2(tune, option):
    assert tune("exp(f32[n])", option)[0] == 2


@pytest.mark.slow
def test_a_run_that_is_stopped_three_ways_resumes_and_tries_nothing_twice(tmp_path):
    specs = [f"dense(f32[{rows},24], const.f32[40,24])" for rows in range(8, 18)]
    (tmp_path / "a.txt").write_text("\n".join(specs))
    command = [sys.executable, "-m", "tuner", "tune", "a.txt", "--db", "a.db", "--trials", "5"]
    options = {"cwd": tmp_path, "env": ENVIRONMENT, "text": True, "stderr": subprocess.PIPE}

    def trials():
        return [record for record in db.find(retired=True) if record.original is None]

    def listen_to_sigint():  # A shell's background jobs, and so their children, ignore it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with Registry(tmp_path / "a.db") as db:
        for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
            goal = len(trials()) + 3
            with subprocess.Popen(command, preexec_fn=listen_to_sigint, **options) as driver:
                assert eventually(lambda goal=goal: len(trials()) >= goal)
                workers, seen = children(driver.pid), {record.id for record in trials()}
                driver.send_signal(number)
                log = driver.communicate()[1]
            assert (driver.returncode, "Traceback" in log) == (status, False), log
            assert ("the same command resumes" in log) == (number != signal.SIGKILL)
            assert workers
            assert eventually(lambda workers=workers: not any(map(alive, workers)))
            assert seen <= {record.id for record in trials()}
        subprocess.run(command, check=True, **options)
        programs = [(record.workload_hash, fingerprint(record.schedule)) for record in trials()]
        assert len(set(programs)) == len(programs) == 5 * len(specs)
        assert all(db.best(spec) for spec in specs)
