"""The commands that read and change a registry, run as a user runs them."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from registry.rules import default_schedule
from registry.schedule import Schedule
from registry.store import Registry, Trial
from registry.target import Target
from registry.workload import Workload
from tests.registry.exchange.logs import ansor
from tests.registry.store import postgres
from tests.registry.store.support import AVX2, AVX512, CUDA, ROOT, dense, search, sql, tiled
from tuner.cli import main, output


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEBOOK_DB", raising=False)

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert code == status, captured.err
        if "--json" in arguments:
            return json.loads(captured.out)
        return captured.out + captured.err

    return run


@pytest.fixture
def stored(cli):
    with Registry("tunebook.db") as db:
        run = db.start_run(AVX2, compiler="1")
        ffn = dense(name="ffn")
        trials = [Trial(tiled(2, ffn), 2e-3), Trial(tiled(4, ffn), 1e-3)]
        hung = Trial(tiled(8, ffn), status="timeout", error="no answer")
        slow, fast, hung = db.commit_trials(run, [*trials, hung])
        other = db.commit(tiled(2, dense(7, "[red]seven"), AVX512), seconds=5e-6)
    return SimpleNamespace(run=run, slow=slow.id, fast=fast.id, hung=hung.id, other=other.id)


def test_help_loads_nothing_heavy():
    script = "import sys; from tuner.cli import main; main(['--help']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "Usage: tunebook" in done.stdout
    assert not {"sqlalchemy", "alembic", "numpy", "llvmlite"} & set(done.stdout.split())


def test_list_shows_the_best_of_each_workload_under_its_target(cli, stored):
    lines = cli("list").splitlines()
    assert (lines[0], lines[4]) == (AVX2, AVX512)
    assert lines[2].split()[:6] == [stored.fast[:8], "ffn", "1.00", "ms", "0.1", "tuned"]
    assert "[red]seven" in lines[6]
    assert "Only the first 1 are shown" in cli("list", "--limit", 1)
    assert "no answer" in cli("list", "--failures")
    assert stored.run[:8] in cli("list", "--runs")


def test_list_by_each_condition(cli, stored):
    def ids(*arguments):
        return [record["id"] for record in cli("list", "--json", *arguments)]

    for workload in ("ffn", "f*", dense().spec, dense().hash[:8]):
        assert ids(workload) == [stored.fast]
    assert ids("--name", "ffn", "--top", 5) == [stored.fast, stored.slow]
    assert ids("--hash", dense().hash[:8], "--history") == [stored.slow, stored.fast, stored.hung]
    assert ids("--family", "ffn") == ids("--since", "2001-01-01") == [stored.fast, stored.other]
    assert ids("--target", AVX512) == ids("--origin", "user") == [stored.other]
    assert ids("--run", stored.run[:8]) == [stored.fast]
    assert ids("--until", "2001-01-01T10:00") == ids("--dialect", "meta_schedule") == []
    failure = {"status": "timeout", "error": "no answer", "records": 1}
    assert cli("list", "--failures", "--json") == [failure]


def test_show_gives_loops_python_and_code(cli, stored):
    schedule = tiled(4)
    assert str(schedule).strip() in cli("show", "ffn")
    assert cli("show", stored.fast[:8], "--json")["trace"] == schedule.trace
    assert cli("show", dense().spec, "--as", "python").startswith("from registry import")
    assert "define" in cli("show", "ffn", "--as", "code")
    assert "timeout: no answer" in cli("show", stored.hung)
    assert "2 best records" in cli("show", "*", status=1)


def test_a_damaged_record_is_reported_and_passed_over(cli, stored):
    sql("tunebook.db", "UPDATE records SET trace = '[' WHERE id = :id", id=stored.fast)
    text = cli("show", "ffn")
    assert f"record    {stored.slow}" in text
    assert f"warning: skipping damaged record {stored.fast}" in text
    assert "damaged" in cli("show", stored.fast)
    assert stored.fast in cli("db", "check", status=1)


def test_pin_unpin_and_prune(cli, stored):
    assert cli("pin", stored.slow[:8], "--json")["pinned"]
    assert cli("prune", "--keep", 1, "--dry-run") == "Would remove 1 record and keep 3.\n"
    assert cli("prune", "ffn", "--keep", 1, "--json") == {"removed": 1, "kept": 2, "dry_run": False}
    assert cli("show", "ffn", "--json")["id"] == stored.slow
    assert stored.slow[:8] in cli("unpin", "ffn")
    assert "was not pinned" in cli("unpin", stored.slow)
    assert cli("show", "ffn", "--json")["id"] == stored.fast


def test_export_import_and_backup(cli, stored, tmp_path, monkeypatch):
    assert cli("export", "-o", "all.jsonl") == "Wrote 4 records to all.jsonl.\n"
    assert cli("export", "-o", "-") == (tmp_path / "all.jsonl").read_text()
    assert cli("export", "--best", "-o", "best.db", "--json")["records"] == 2
    cli("db", "backup", "copy.db")
    monkeypatch.setenv("TUNEBOOK_DB", "second.db")
    reports = cli("import", "best.db", "all.jsonl", "copy.db", "--json")
    assert [(report["added"], report["present"]) for report in reports] == [(2, 0), (2, 2), (0, 4)]
    assert cli("db", "check") == "second.db: no problems.\n"
    assert "up to date" in cli("db", "upgrade")


def test_import_names_bad_lines_and_goes_on_to_the_next_file(cli, tmp_path):
    (tmp_path / "log.json").write_text(f"{ansor([0.5])}\n{ansor([0.1])[:-9]}")
    text = cli("import", "absent.json", "log.json", status=1)
    assert "error: cannot read absent.json" in text
    assert "log.json:2: cut short" in text
    assert "added 1 record, skipped 1 bad line" in text
    assert cli("export", "--format", "auto_scheduler", "-o", "-") == f"{ansor([0.5])}\n"
    assert "cannot compile" in cli("show", "matmul*", "--as", "python", status=1)


def test_stored_text_cannot_drive_the_terminal(cli):
    with Registry("tunebook.db") as db:
        failed = Trial(tiled(2), status="error", error="\x1b[2J[bold]")
        [record] = db.commit_trials(db.start_run(AVX2, compiler="1"), [failed])
    for text in (cli("list", "--failures"), cli("show", record.id)):
        assert r"\x1b[2J[bold]" in text


def test_verify_demotes_a_bad_leader_and_retimes_its_successor(cli):
    with Registry("tunebook.db") as db:
        bad, good = db.commit_many([(tiled(2, target="cpu"), 1), (Schedule(dense()), 2)])
    sql("tunebook.db", "UPDATE records SET trace = '[{}]' WHERE id = :id", id=bad.id)
    verdicts = cli("verify", "--json", status=1)
    assert [(v["record"]["id"], v["status"]) for v in verdicts] == [
        (bad.id, "error"),
        (good.id, "ok"),
    ]
    assert cli("show", dense().spec, "--json")["seconds"] == verdicts[1]["seconds"] != 2
    assert cli("verify", "--dry-run").endswith("1 good, 0 bad, 0 skipped.\n")


@pytest.mark.parametrize(
    "command",
    ["list", "show x", "pin x", "unpin x", "verify", "prune --keep 1", "export -o x", "db check"],
)
def test_a_missing_registry_is_one_message_and_is_not_created(cli, command, tmp_path):
    [message] = cli(*command.split(), status=1).splitlines()
    assert message.startswith("error: there is no registry at tunebook.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    ["frob", "list --top 0", "list --since May", "list --history --top 2", "prune", "db backup"],
)
def test_wrong_usage_is_status_2(cli, command):
    assert "Usage:" in cli(*command.split(), status=2)


def test_postgres_is_served_and_its_password_is_never_printed(cli, stored):
    url = postgres.server().new_database()
    text = cli("db", "upgrade", "--db", url) + cli("import", "tunebook.db", "--db", url)
    text += cli("import", url) + str(cli("import", url + "x", "--json", status=1))
    text += cli("db", "check", "--db", url) + cli("db", "backup", "copy.db", "--db", url)
    text += cli("show", "absent", "--db", url, status=1) + cli("export", "-o", url, status=1)
    assert text.count("tester:***@") >= 7
    assert postgres.PASSWORD not in text
    assert cli("list", "--db", "copy.db", "--json") == cli("list", "--json")


def test_durations_keep_three_digits_across_units():
    times = [12.345, 0.99996, 0.0123, 9.996e-6, 2e-7]
    assert list(map(output.duration, times)) == ["12.3 s", "1.00 s", "12.3 ms", "10.0 µs", "200 ns"]


def test_show_gives_a_gpu_records_cuda(cli):
    with Registry("tunebook.db") as db:
        record = db.commit(default_schedule(dense(), Target.parse(CUDA)), seconds=1)
    assert "__global__" in cli("show", record.id, "--as", "code")


def test_a_product_in_a_spec_is_no_wildcard(cli):
    product, total = (Workload.parse(f"f32[8] {sign} f32[8]") for sign in "*+")
    with Registry("tunebook.db") as db:
        db.commit_many((tiled(n, w), n) for w in (product, total) for n in (1, 2))
    assert cli("prune", product.spec, "--keep", 1, "--json")["removed"] == 1
    assert len(cli("list", total.spec, "--history", "--json")) == 2
    assert len(cli("list", "f32[8]*", "--json")) == 2


def test_a_name_stands_for_the_sizes_that_dim_made_of_it(cli):
    layer = Workload.parse("dense(f32[n,32], const.f32[16,32])", "ffn")
    others = [layer.bind(n=2), layer.bind(n=7), Workload.parse("relu(f32[8])", "ffn2")]
    with Registry("tunebook.db") as db:
        db.commit_many((tiled(1, workload), 1) for workload in others)
    for arguments in (["ffn"], ["--family", "ffn"]):
        found = cli("list", *arguments, "--json")
        assert [record["workload"] for record in found] == ["ffn[n=2]", "ffn[n=7]"]
    for name in ("ffn", "ffn[n=7]"):
        assert "give its spec" in cli("explain", name, status=1)


def test_namesakes_are_told_apart(cli):
    relu, tanh = (Workload.parse(f"{name}(f32[8])", "act") for name in ("relu", "tanh"))
    with Registry("tunebook.db") as db:
        db.commit_many((tiled(1, w), 1) for w in (dense(5, "mine"), dense(9, "mine"), relu, tanh))
    for text in (cli("list"), cli("show", "*", status=1)):
        for label in ("mine (x0[5,32])", "mine (x0[9,32])", f"act ({relu.hash[:8]})"):
            assert label in text


@pytest.mark.parametrize(
    "command",
    ["list", "show ffn", "unpin ffn", "verify", "prune --keep 1", "export -o x", "report -o x"],
)
def test_a_mistyped_target_is_an_error_not_an_empty_result(cli, stored, command):
    assert "unknown target 'gpu'" in cli(*command.split(), "--target", "gpu", status=1)


def test_tvms_targets_and_an_absent_gpu_are_still_filters(cli, tmp_path):
    (tmp_path / "log.json").write_text(ansor([0.5]))
    cli("import", "log.json")
    assert len(cli("list", "--target", "llvm", "--json")) == 1
    assert cli("list", "--target", "cuda", "--json") == []


def test_a_narrow_terminal_breaks_a_spec_between_its_inputs(cli, monkeypatch):
    workload = Workload.parse("gelu(dense(f32[16,64], const.f32[32,64]) + const.f32[32])")
    with Registry("tunebook.db") as db:
        db.pin(db.commit(tiled(2, workload), seconds=1e-6))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = re.sub(r"\x1b\[\d*m", "", cli("list"))
    assert max(map(len, text.splitlines())) <= 80
    for piece in ("f32[16,64]", "const.f32[32,64]", "const.f32[32]", "user, pinned"):
        assert piece in text


def test_a_name_may_look_like_a_spec_and_a_wrong_spec_is_explained(cli):
    with Registry("tunebook.db") as db:
        record = db.commit(tiled(2, dense(name="float32[64,32]")), seconds=1)
    assert cli("show", "float32[64,32]", "--json")["id"] == record.id
    assert "did you mean 'dense'" in cli("show", "dens(f32[64,32], f32[16,32])", status=1)


def test_a_terminal_too_narrow_for_a_table_loses_none_of_it(cli, stored, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    row = cli("list", "ffn").splitlines()[2]
    assert row.split()[:6] == [stored.fast[:8], "ffn", "1.00", "ms", "0.1", "tuned"]


def test_a_model_is_listed_shown_pinned_and_compared_by_its_name(cli, stored):
    assert cli("list", "--models", "--json") == []
    cli("tag", "v1")
    with Registry("tunebook.db") as db:
        ids = {name: record.id for name, record in search(db).items()}
    listed = cli("list", "--models")
    assert listed == cli("list", "encoder") == cli("show", "encoder")
    assert [line.split()[:5] for line in listed.splitlines()[2:]] == [
        [ids["float32"][:8], "0", "9.00", "s", "1.11×"],
        [ids["int16"][:8], "0.001", "6.00", "s", "1.67×"],
        [ids["int8"][:8], "0.02", "3.00", "s", "3.33×"],
    ]
    assert "plans of 1 model" in cli("list") and len(cli("list", "--json")) == 2
    assert len(cli("list", "encoder", "--history", "--json")) == 4
    assert re.search(r"error +0.02\n(?s:.*)ffn +int8 +750 ms +75.0%", cli("show", ids["int8"]))
    assert f"{ids['int8'][:8]} 3.00 s, error 0.02" in cli("diff", "v1")

    assert "give the id of one of its plans" in cli("pin", "encoder", status=1)
    cli("pin", ids["bfloat16"])
    (model,) = cli("list", "--models", "--json")
    assert model == cli("show", "encoder", "--json")
    assert (model["name"], model["pinned"]["plan"]["precisions"]["ffn"]) == ("encoder", "bfloat16")
    assert "Unpinned" in cli("unpin", "encoder")
    assert "Removed 1 record and kept 3" in cli("prune", "encoder", "--keep", "1")
    assert "Plans are not verified" in cli("verify", "encoder")
