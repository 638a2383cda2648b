"""Workload files, as people save them."""

from pathlib import Path

import pytest

from registry.errors import SpecError
from registry.workload import Workload, te
from registry.workload.files import read_workloads, write_workloads

X = te.placeholder((4,))
CUSTOM = Workload([X], [te.compute((4,), lambda i: X[3 - i])], "flip: #1")
CLEAN = f"# Layers\ncafé: relu(f32[2,3])\nexp(f32[n])\n{CUSTOM.to_json()}\n"
EXPECTED = [Workload.parse("relu(f32[2,3])", "café"), Workload.parse("exp(f32[n])"), CUSTOM]

VARIANTS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(True)),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 unmarked, not from ASCII": ("\u200b" + CLEAN).encode("utf-16-le"),
    "utf-32 unmarked": CLEAN.encode("utf-32-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "blanks and tabs": CLEAN.replace("\n", " \n\n\t").replace("é: ", "é\t:\t").encode(),
    "comments": CLEAN.replace("\n", "  # it's: fine\n").encode(),
    "latin-1 comment": "# ½\n".encode("latin-1") + CLEAN.encode(),
    "long types": CLEAN.replace("f32", "float32").encode(),
    "no last newline": CLEAN.rstrip().encode(),
}


def named(workloads):
    return [(workload.name, workload.hash) for workload in workloads]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_the_same(tmp_path, variant):
    path = tmp_path / "layers.txt"
    path.write_bytes(VARIANTS[variant])
    assert named(read_workloads(path)) == named(EXPECTED)


def test_all_mistakes_are_given_with_file_and_line(tmp_path):
    path = tmp_path / "layers.txt"
    lines = ["relu(f32[2])", "", "a: rleu(f32[2])", "{", "b:", CUSTOM.to_json() * 2, "é: f32[2]"]
    path.write_bytes("\r\n".join(lines).encode("latin-1"))
    with pytest.raises(SpecError) as caught:
        read_workloads(path)
    mistakes = [line for line in str(caught.value).splitlines() if not line.startswith(" ")]
    expected = {3: "did you mean 'relu'", 4: "JSON", 5: "empty", 6: "own line", 7: "not UTF-8"}
    for mistake, (number, cause) in zip(mistakes, expected.items(), strict=True):
        assert mistake.startswith(f"{path}:{number}: ")
        assert cause in mistake


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(SpecError, match="No such file"):
        read_workloads(tmp_path / "missing.txt")
    (tmp_path / "data.db").write_bytes(b"SQLite format 3\0" + bytes(range(256)))
    with pytest.raises(SpecError, match="not a text file"):
        read_workloads(tmp_path / "data.db")


def test_what_is_written_is_read_back(tmp_path):
    path = tmp_path / "layers.txt"
    workloads = [*EXPECTED, EXPECTED[1].bind(n=3), Workload.parse("relu(f32[1])", "# {odd}")]
    write_workloads(path, workloads)
    assert named(read_workloads(path)) == named(workloads)
    assert path.read_text("utf-8").splitlines()[:2] == ["café: relu(f32[2,3])", "exp(f32[n])"]


def test_the_benchmark_suite_reads():
    workloads = read_workloads(Path(__file__).parents[3] / "scripts" / "suite.txt")
    assert (workloads[0].name, workloads[0].flops) == ("matmul_1024", 2 * 1024**3)
    assert len(set(workloads)) == len(workloads)
