"""`tunebook report` and `tuner.write_report` write one file, and harm no other."""

import io
import json
import re
from pathlib import Path

import pytest

import tuner
from registry import Registry, TunebookError
from tests.registry.store import postgres
from tests.registry.store.support import AVX512, ROOT
from tests.tuner.report.support import fill, fill_plans
from tuner.cli import main


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEBOOK_DB", raising=False)
    with Registry("tunebook.db") as db:
        fill(db)


@pytest.mark.parametrize(
    ("options", "rows"),
    [([], 5), (["ffn"], 2), (["--name", "s*"], 2), (["ffn", "--target", AVX512], 1)],
)
def test_it_reports_what_the_filters_choose(capsys, options, rows):
    assert main(["report", "-o", "new/report.html", "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": "new/report.html", "workloads": rows}
    assert Path("new/report.html").read_text("ascii").count('"updated":') == rows


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ([], "1 model and 5 workloads"),
        (["bert"], "1 model and 1 workload"),
        (["--name", "*r*"], "1 model and 2 workloads"),
        (["--name", "*"], "1 model and 5 workloads"),
        (["ffn"], "2 workloads"),
        (["--target", AVX512], "1 workload"),
    ],
)
def test_a_model_is_found_by_its_name_with_its_layers_workloads(capsys, options, shown):
    with Registry("tunebook.db") as db:
        fill_plans(db)
    assert main(["report", "-o", "report.html", *options]) == 0
    assert capsys.readouterr().out == f"Wrote a report of {shown} to report.html.\n"


def test_it_replaces_an_earlier_report_but_no_other_file_unasked(capsys):
    Path("notes.html").write_text("mine")
    assert main(["report", "-o", "notes.html"]) == 1
    assert "--force" in capsys.readouterr().err
    assert Path("notes.html").read_text() == "mine"
    assert main(["report", "-o", "notes.html", "--force"]) == 0
    assert main(["report", "-o", "notes.html"]) == 0
    assert capsys.readouterr().out.endswith("Wrote a report of 5 workloads to notes.html.\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "tunebook.db", "--force"], "the registry itself"),
        (["-o", "."], "is a folder"),
        (["-o", ""], "is a folder"),
        (["-o", "tunebook.db/report.html"], "cannot write"),
        (["-o", "report.html", "--db", "absent.db"], "there is no registry"),
        (["-o", "report.html", "absent"], "nothing in tunebook.db matches"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(capsys, options, cause):
    assert main(["report", *options]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert {path.name.partition("-")[0] for path in Path().iterdir()} == {"tunebook.db"}


def test_standard_output_gets_the_page_alone(capsys):
    assert main(["report", "-o", "-"]) == 0
    assert re.fullmatch("<!doctype html>.*</html>\n", capsys.readouterr().out, re.DOTALL)


def test_wrong_arguments_from_python_are_named():
    with pytest.raises(TunebookError, match="path or a text stream"):
        tuner.write_report("tunebook.db", None)
    with pytest.raises(TunebookError, match="unknown filter 'nmae'"):
        tuner.write_report("tunebook.db", "report.html", nmae="ffn")


def test_a_postgres_password_stays_out_of_the_page():
    url, page = postgres.server().new_database(), io.StringIO()
    with Registry(url) as db:
        fill(db)
    assert tuner.write_report(url, page) == 5
    assert "tester:***@" in page.getvalue()
    assert postgres.PASSWORD not in page.getvalue()


def test_the_manuals_example_runs():
    manual = (ROOT / "docs" / "cli.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    assert Path("ffn.html").read_text().count('"updated":') == 2


def test_force_does_not_replace_a_database_in_use(capsys):
    with Registry("other.db") as other:
        fill(other)
        assert main(["report", "-o", "other.db", "--force"]) == 1
    assert "in use" in capsys.readouterr().err
    assert Path("other.db").read_bytes().startswith(b"SQLite")
