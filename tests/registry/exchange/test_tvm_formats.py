"""TVM's logs go in, can be queried, stay away from our compiler, and come back the same."""

import json
import math

import pytest

from registry.errors import RegistryError
from registry.exchange import export_records, import_records
from registry.exchange.meta_schedule import RECORD_FILE, WORKLOAD_FILE
from registry.store import Registry
from tests.registry.exchange.logs import ansor, meta_folder, meta_record, meta_workload

ANSOR = [
    ansor([0.4, 0.1]),
    ansor([0.2, 0.2]),
    ansor([1e10], error_no=7),
    ansor([0.5], target="cuda -keys=cuda,gpu -arch=sm_86"),
    ansor([0.7], size=16),
]
WORKLOADS = [meta_workload(n) for n in range(3)]
RECORDS = [
    meta_record(2, [0.3]),
    meta_record(0, [0.2]).replace("0.2", "0.20000000000000001110"),
    meta_record(2, [0.1]),
    meta_record(2, [1e10]),
    meta_record(2, None, kind=None),
]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "ansor.json"
    path.write_text("# A comment\n" + "\n".join(ANSOR) + "\n")
    return path


@pytest.fixture
def folder(tmp_path):
    return meta_folder(tmp_path / "work", WORKLOADS, RECORDS)


def text_of(folder):
    return [(folder / name).read_text().split() for name in (WORKLOAD_FILE, RECORD_FILE)]


def test_both_formats_come_back_as_they_went_in_even_through_our_export(db, log, folder, tmp_path):
    assert [import_records(db, source).added for source in (log, folder)] == [5, 5]
    assert [import_records(db, source).added for source in (log, folder / RECORD_FILE)] == [0, 0]
    export_records(db, tmp_path / "ours.jsonl")
    second = Registry(":memory:")
    assert import_records(second, tmp_path / "ours.jsonl").problems == []
    assert list(second.find()) == list(db.find())
    for registry in (db, second):
        export_records(registry, tmp_path / "back.json", format="auto_scheduler", overwrite=True)
        export_records(registry, tmp_path / "back", format="meta_schedule", overwrite=True)
        assert (tmp_path / "back.json").read_text().splitlines() == ANSOR
        assert text_of(tmp_path / "back") == [WORKLOADS, RECORDS]


def test_best_only_ranks_by_mean_within_each_target_and_renumbers(db, log, folder, tmp_path):
    import_records(db, log)
    import_records(db, folder)
    export_records(db, tmp_path / "best.json", format="auto_scheduler", best=True)
    assert (tmp_path / "best.json").read_text().splitlines() == [ANSOR[n] for n in (3, 1, 4)]
    export_records(db, tmp_path / "best", format="meta_schedule", best=True)
    assert text_of(tmp_path / "best") == [WORKLOADS[::2], [RECORDS[1], "[1" + RECORDS[2][2:]]]


def test_they_can_be_queried_but_never_reach_our_compiler(db, log, folder):
    import_records(db, log)
    import_records(db, folder)
    [record] = db.find(target="cuda")
    assert (record.workload_name, record.seconds) == ('matmul(8,"float32")', 0.5)
    assert (record.origin, record.created.year) == ("imported", 2023)
    assert [r.seconds for r in db.find(name="float32[3,8]", top=9)] == [0.1, 0.3]
    assert {failure.status for failure in db.failures()} == {"timeout", "error"}
    assert db.records() == db.workloads() == db.targets() == db.check() == []
    assert db.best(record.workload_hash, "cuda -arch=sm_86") is None
    with pytest.raises(RegistryError, match="cannot compile"):
        db.pin(record)


def test_no_false_time_becomes_the_best(db, tmp_path):
    false = [[0], [-1], [math.nan], [1e10], [None], [], [1e-9, 1e10], [-1, 1.5], ["0.1"], [10**400]]
    (tmp_path / "log").write_text("\n".join(map(ansor, [*false, [2.0]])))
    records = [meta_record(0, times) for times in [*false, None, [2.0]]]
    sources = tmp_path / "log", meta_folder(tmp_path / "work", WORKLOADS, records)
    assert [import_records(db, source).added for source in sources] == [11, 12]
    assert [record.seconds for record in db.find(top=99)] == [2.0, 2.0]


def test_a_battered_log_gives_its_good_records_and_the_numbers_of_its_bad_lines(db, tmp_path):
    autotvm = json.dumps({"input": ["llvm"], "config": {}, "result": [[0.1], 0, 1, 1]})
    text = [ANSOR[0], "", ANSOR[1] + ANSOR[2], autotvm, '{"i": 3}', ANSOR[3], ANSOR[4][:-30]]
    (tmp_path / "log").write_bytes("\r\n".join(text).encode("utf-8-sig"))
    report = import_records(db, tmp_path / "log")
    assert [record.trace_json for record in db.find()] == ANSOR[:4]
    assert [(p.line, p.skipped) for p in report.problems] == [
        (3, False),
        (4, True),
        (5, True),
        (7, True),
    ]
    assert "AutoTVM" in report.problems[1].message
    assert (report.added, report.skipped) == (4, 3)


def test_a_damaged_workload_line_misfiles_no_record(db, tmp_path):
    workloads = [WORKLOADS[0], WORKLOADS[1][:-5], WORKLOADS[2]]
    records = [meta_record(number, [1.0]) for number in (1, 2, 3, -1)]
    report = import_records(db, meta_folder(tmp_path / "work", workloads, records))
    places = [(problem.source.rpartition("/")[2], problem.line) for problem in report.problems]
    assert places == [(WORKLOAD_FILE, 2), (RECORD_FILE, 1), (RECORD_FILE, 3), (RECORD_FILE, 4)]
    [record] = db.find()
    assert next(db.definitions(workload=record.workload_hash)).definition == WORKLOADS[2]


def test_a_stray_line_among_the_workloads_misfiles_no_record(tmp_path):
    db, workloads = Registry(":memory:"), [WORKLOADS[0], "```", *WORKLOADS[1:]]
    records = [meta_record(number, [number + 1.0]) for number in range(3)]
    report = import_records(db, meta_folder(tmp_path / "work", workloads, records))
    assert [record.seconds for record in db.find()] == [1.0]
    assert "in doubt" in report.problems[1].message


def test_an_empty_file_is_remarked_on(tmp_path):
    (tmp_path / "log").touch()
    report = import_records(Registry(":memory:"), tmp_path / "log")
    assert ([p.message for p in report.problems], report.skipped) == (["the file is empty"], 0)


def test_a_very_long_target_is_stored(db, tmp_path):
    flags = ",".join(f"+{n * 7919 % 10007}é" for n in range(3000))
    (tmp_path / "log").write_text("\n".join(ansor([1.0], target=f"llvm {flags}{n}") for n in "12"))
    import_records(db, tmp_path / "log")
    assert len(list(db.find(top=1))) == 2


def test_what_is_no_log_is_refused_by_name(folder, tmp_path):
    db = Registry(":memory:")
    (tmp_path / "notes.txt").write_text("hello\n" * 500)
    (tmp_path / "indented.json").write_text(json.dumps([json.loads(ANSOR[0])], indent=1))
    (folder / WORKLOAD_FILE).unlink()
    causes = {
        tmp_path / "notes.txt": "nothing in .* can be imported",
        tmp_path / "indented.json": "spread over several lines",
        tmp_path / "absent": "No such file",
        folder: f"has no {WORKLOAD_FILE}",
        folder / RECORD_FILE: "read together",
    }
    for source, cause in causes.items():
        with pytest.raises(RegistryError, match=cause):
            import_records(db, source)
    with pytest.raises(RegistryError, match="no auto_scheduler records"):
        export_records(db, tmp_path / "out", format="auto_scheduler")
