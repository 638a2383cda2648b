"""The list of commands, and the one place where errors become messages and exit statuses.

A command imports what it needs inside its function, so that `--help` answers at once.
"""

from __future__ import annotations

import contextlib
import errno
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from registry.errors import TunebookError
from tuner.cli import help, output, streams
from tuner.cli.commands import (
    bench,
    database,
    exchange,
    explain,
    listing,
    pins,
    prune,
    show,
    tune,
    verify,
)
from tuner.cli.commands.report import report

app = typer.Typer(
    help="Find and remember the fastest way to run each tensor computation.",
    epilog="`tunebook COMMAND --help` lists a command's options.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Specs are full of square brackets.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command("tune")(tune.tune)
app.command("bench")(bench.bench)
app.command("explain")(explain.explain)
app.command("list")(listing.list_records)
app.command("show")(show.show)
app.command("pin")(pins.pin)
app.command("unpin")(pins.unpin)
app.command("verify")(verify.verify)
app.command("prune")(prune.prune)
app.command("import")(exchange.import_files)
app.command("export")(exchange.export)
app.command("report")(report)
app.add_typer(database.app, name="db")
help.use_for(app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"tunebook {version('tunebook')}")
        except PackageNotFoundError:
            print("tunebook (a checkout that is not installed)")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def run(argv: Sequence[str] | None = None) -> int:
    streams.prepare()
    fault: OSError | None = None
    try:
        status = _status(argv)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        status, fault = 1, error
    fault = streams.flush() or fault
    # A reader that has seen enough, as `head` has, needs no message.
    if fault and fault.errno != errno.EPIPE:
        with contextlib.suppress(OSError):
            output.note(f"error: cannot write {fault.filename or 'the output'}: {fault.strerror}")
    return status or int(fault is not None)


def _status(argv: Sequence[str] | None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
        try:
            app(args=None if argv is None else list(argv), prog_name="tunebook")
        except TunebookError as error:
            output.note(f"error: {error}")
            return 1
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0
