"""`tunebook db`: upgrade, check and back up a registry."""

from __future__ import annotations

from typing import Annotated

import typer

from tuner.cli import options, output

app = typer.Typer(
    help="Upgrade, check or back up the registry.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def upgrade(db: options.Db = options.DEFAULT_DB, json: options.Json = False) -> None:
    """Bring the schema up to date. A SQLite file is backed up first."""
    from registry import store
    from registry.store.connection.location import without_password

    result, shown = store.upgrade(db), without_password(db)
    if json:
        output.print_json(vars(result))
    elif result.before is None:
        output.say(f"Created {shown} at revision {result.after}.")
    elif result.before == result.after:
        output.say(f"{shown} is up to date, at revision {result.after}.")
    else:
        output.say(f"Upgraded {shown} from revision {result.before} to {result.after}.")
        if result.backup:
            output.say(f"The file as it was is in {result.backup}.")


@app.command()
def check(db: options.Db = options.DEFAULT_DB, json: options.Json = False) -> None:
    """Look for damage, and replay every good record. Changes nothing."""
    with options.reading(db) as registry:
        problems = registry.check()
    verdict = output.count(len(problems), "problem") if problems else "no problems"
    text = "\n".join([*problems, f"{registry.location}: {verdict}."])
    output.result({"ok": not problems, "problems": problems}, text, json)
    if problems:
        raise typer.Exit(1)


@app.command()
def backup(
    destination: Annotated[str, options.argument("FILE")],
    db: options.Db = options.DEFAULT_DB,
    json: options.Json = False,
) -> None:
    """Copy the registry to a new SQLite FILE. It may be written meanwhile."""
    with options.reading(db) as registry:
        registry.backup(destination)
    output.result({"path": destination}, f"Backed up {registry.location} to {destination}.", json)
