"""A command that fails leaves the disk as it was, and idle input costs little."""

import gzip
import os
import resource
import shutil
import tracemalloc
from pathlib import Path

import pytest

from registry import Workload
from registry.errors import SpecError
from registry.exchange import lines, native
from registry.workload import files
from tests.registry.store.support import ROOT, fork, wait
from tuner.cli import main

FIXTURES = ROOT / "tests" / "registry" / "store" / "fixtures"
NEW = "--db new/er/registry.db"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEBOOK_DB", raising=False)
    assert main(["import", str(FIXTURES / "0001.jsonl")]) == 0
    shutil.copy(FIXTURES / "0001.jsonl", "earlier.jsonl")
    Path("junk.txt").write_text("junk\n")
    Path("cut.jsonl").write_text(f'{native.HEADER}\n{{"type":"work')


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        f"import absent.jsonl {NEW}",
        f"import junk.txt {NEW}",
        f"import cut.jsonl {NEW}",
        f"import . {NEW}",
        f"tune junk.txt {NEW}",
        f"tune exp(f32[n]) {NEW}",
        f"tune exp(f32[4]) --target tpu {NEW}",
        f"pin abc {NEW}",
        f"verify {NEW}",
        f"prune --keep 1 {NEW}",
        f"db upgrade --db new/{'x' * 300}",
        f"db backup new/{'x' * 300}/copy.db",
        f"export -o new/out.jsonl {NEW}",
        "export nothing -o new/out.jsonl",
        "report -o junk.txt",
    ],
    ids=lambda command: command[:40],
)
def test_a_refused_command(command):
    before = contents()
    assert main(command.split()) == 1
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        f"db upgrade {NEW}",
        f"import earlier.jsonl {NEW}",
        "db backup new/copy.db",
        "export -o earlier.jsonl",
        "export -o new/out.jsonl.gz",
        "export -o new/out.db",
        "export -o new/tvm --format meta_schedule",
        "report -o new/report.html",
        None,
    ],
)
def test_a_full_disk(command, capsys):  # Otherwise the messages go to a file, too.
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        if command:
            assert main(command.split()) == 1
            return
        with pytest.raises(SpecError, match="cannot write"):
            files.write_workloads("junk.txt", [Workload.parse("exp(f32[4])")] * 20)

    before = contents()
    assert wait(fork(work)) == 0
    assert contents() == before


@pytest.mark.parametrize("idle", ["\n", " \r\n", "#\n"])
def test_idle_lines_are_counted_but_neither_kept_nor_parsed(idle, monkeypatch):
    count, parsed = 1 << 19, []
    Path("idle.gz").write_bytes(gzip.compress(f"{idle * count}[]\n{idle}[]".encode()))
    Path("idle.txt").write_text(f"{idle * count}exp(f32[4])", newline="")
    monkeypatch.setattr(lines, "parse", lambda number, line: parsed.append(number) or ())
    monkeypatch.setattr(files, "MAX_FILE_BYTES", os.path.getsize("idle.txt"))
    tracemalloc.start()
    try:
        list(lines.read(Path("idle.gz")))
        (workload,) = files.read_workloads("idle.txt")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (parsed, workload.place) == ([count + 1, count + 3], f"idle.txt:{count + 1}")
    assert peak < 5 * files.MAX_FILE_BYTES


def test_a_huge_line_of_a_workload_file_is_not_parsed():
    Path("huge.txt").write_text('{"stages":[' + "[]," * 3_000_000)
    with pytest.raises(SpecError, match=r"huge\.txt:1: this line is longer than"):
        files.read_workloads("huge.txt")
