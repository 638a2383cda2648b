"""The list of commands, and the one place where errors become messages and exit statuses.

A command imports what it needs inside its function, so that `--help` answers at once.
"""

from __future__ import annotations

import codecs
import contextlib
import errno
import io
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from registry.errors import TunebookError
from tuner.cli import output
from tuner.cli.commands import (
    bench,
    check,
    database,
    exchange,
    explain,
    history,
    listing,
    pins,
    prune,
    show,
    tune,
    verify,
)
from tuner.cli.commands.compile import compile_model
from tuner.cli.commands.report import report
from tuner.report.text import plain

_LOOK_ALIKES = {"µ": "u", "×": "x", "…": "...", "–": "-", "·": "*", "²": "^2"}

app = typer.Typer(
    help="Find and remember the fastest way to run each tensor computation.",
    epilog="`tunebook COMMAND --help` lists a command's options.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Specs are full of square brackets.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Arguments are hidden and described here, since Typer would list them with their Python types.
_SOURCE = (
    "SOURCE is a spec such as 'dense(f32[8,64], const.f32[32,64])', a file with one a line, or an "
    "ONNX model."
)
_STORED = "WORKLOAD is a name, a spec or the start of a hash."
_WORKLOAD = f"{_STORED} Default: every one."
_RUN = "RUN is the start of an id in `tunebook log`: of a run, a commit or a deletion."
_RECORD = "RECORD is the start of a record's id, or a workload's name, spec or hash for its best."
_FILE = (
    "FILE is an export, a registry or its URL, an auto_scheduler log, a MetaSchedule folder, "
    "a Kernel Tuner cache, a T4 file or a folder of vLLM's configurations."
)

app.command("tune", epilog=_SOURCE)(tune.tune)
app.command("bench", epilog=_SOURCE)(bench.bench)
app.command("compile", epilog="MODEL is an ONNX file.")(compile_model)
app.command("explain", epilog=_SOURCE)(explain.explain)
app.command("check", epilog=_SOURCE)(check.check)
app.command("list", epilog=_WORKLOAD)(listing.list_records)
app.command("show", epilog=_RECORD)(show.show)
app.command("pin", epilog=_RECORD)(pins.pin)
app.command("unpin", epilog=_RECORD)(pins.unpin)
app.command("log")(history.log)
app.command("tag", epilog="TAG is a name such as v1.2. Default: list them.")(history.tag)
app.command("diff", epilog="TAG is a tag's name. OTHER is another, in place of now.")(history.diff)
app.command("revert", epilog=_RUN)(history.revert)
app.command("rename", epilog=f"{_STORED} NAME is its new name.")(history.rename)
app.command("delete", epilog=_STORED)(history.delete)
app.command("verify", epilog=_WORKLOAD)(verify.verify)
app.command("prune", epilog=_WORKLOAD)(prune.prune)
app.command("import", epilog=_FILE)(exchange.import_files)
app.command("export", epilog=_WORKLOAD)(exchange.export)
app.command("report", epilog=_WORKLOAD)(report)
app.add_typer(database.app, name="db")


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
    codecs.register_error("tunebook.look-alike", _look_alike)
    streams = [stream for stream in (sys.stdout, sys.stderr) if type(stream) is io.TextIOWrapper]
    for stream in streams:
        stream.reconfigure(errors="tunebook.look-alike")
    try:
        # A stream is None if the command was started with it closed.
        with (
            contextlib.redirect_stdout(sys.stdout or io.StringIO()),
            contextlib.redirect_stderr(sys.stderr or io.StringIO()),
        ):
            status = _status(argv)
            sys.stdout.flush()
            return status
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        if error.errno != errno.EPIPE:  # A reader that has seen enough needs no message.
            message = f"error: cannot write {error.filename or 'the output'}: {error.strerror}"
            with contextlib.suppress(OSError):
                print(plain(message), file=sys.stderr)
        return 1
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and print a traceback.
                with contextlib.suppress(OSError):
                    stream.close()


def _look_alike(error: UnicodeError) -> tuple[str, int]:
    """Where the locale lacks them, our few symbols get a look-alike, and others an escape."""
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_LOOK_ALIKES.get(c) or json.dumps(c)[1:-1] for c in characters), error.end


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
