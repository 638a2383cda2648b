"""docs/cli.md and `--help` describe the commands that there are."""

import re
import shlex

import pytest
import typer

from tests.registry.store.support import ROOT
from tuner.cli import main
from tuner.cli.app import app

MANUAL = (ROOT / "docs" / "cli.md").read_text("utf-8")


def leaves(command, path=()):
    if not getattr(command, "commands", None):
        return {" ".join(path): command}
    nested = (leaves(child, (*path, name)) for name, child in command.commands.items())
    return {name: leaf for found in nested for name, leaf in found.items()}


COMMANDS = leaves(typer.main.get_command(app))


def options_of(name):
    found = (p for p in COMMANDS[name].params if p.param_type_name == "option" and not p.hidden)
    return {option for p in found for option in (*p.opts, *p.secondary_opts)}


def test_the_manual_lists_every_command_and_each_takes_a_registry_and_prints_json():
    rows = "".join(line for line in MANUAL.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`([a-z ]+)`", rows)) == sorted(COMMANDS)
    for name in COMMANDS:
        assert {"--db", "--json"} <= options_of(name), name


@pytest.mark.parametrize("page", ["models", "plans", "serving", "deploying"])
def test_the_guides_name_only_real_options(page):
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    commands = re.findall(r"^tunebook (\w+) (.*)", text, re.MULTILINE)
    assert commands
    for name, rest in commands:
        given = {word for word in shlex.split(rest, comments=True) if word.startswith("-")}
        assert given <= options_of(name), name


def test_the_tour_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNEBOOK_DB", raising=False)
    [tour] = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    for line in tour.splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    assert {"report.html", "best.db"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("name", ["", "db", *COMMANDS])
def test_help_fits_80_columns_in_whole_sentences_without_type_names(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main([*name.split(), "--help"]) == 0
    text = capsys.readouterr().out
    usage, *lines = text.splitlines()
    assert usage.startswith(f"Usage: tunebook {name}")
    assert max(map(len, [usage, *lines])) <= 80
    assert not [line for line in lines if re.search(r"[a-z]\.\.\.$|<(str|int|float|list)", line)]
    if name in COMMANDS:
        assert options_of(name) <= set(re.findall(r"-[-\w]+", text))
        for parameter in COMMANDS[name].params:
            assert parameter.help or re.search(rf"{parameter.metavar}( is |\. )", text)


def test_help_gives_choices_and_defaults(capsys):
    main(["list", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--db PATH|URL The registry. [env var: TUNEBOOK_DB; default: tunebook.db]" in text
    assert "tuned|manual|user|imported" in text
    assert "--top N " in text
