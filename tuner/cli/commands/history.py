"""`tunebook log`, `tag`, `diff`, `revert`, `rename` and `delete`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.errors import RegistryError
from tuner.cli import options, output, stored_models
from tuner.cli.commands.listing import moment
from tuner.report.text import described

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.events import Event

_ROWS = 50


def log(
    db: options.Db = options.DEFAULT_DB,
    since: options.Since = None,
    limit: Annotated[
        int | None, options.how_many(f"At most so many. Default: {_ROWS} in a table.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List who changed what, newest first."""
    start = moment(since, "--since") or datetime.min
    start = start if isinstance(start, datetime) else datetime.combine(start, time.min)
    start = start if start.tzinfo else start.replace(tzinfo=UTC)
    with options.reading(db) as registry:
        found = [event for event in registry.log() if event.created >= start]
        _print(registry, shown := found[: limit or (None if json else _ROWS)], json)
    if len(shown) < len(found) and not json:
        output.note(f"{len(found) - len(shown):,} older ones are not shown: raise --limit.")


def tag(
    name: Annotated[str | None, options.argument("TAG")] = None,
    db: options.Db = options.DEFAULT_DB,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag.")] = False,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Name what is served now, or list the tags."""
    if name is None:
        if delete:
            raise typer.BadParameter("name the tag to remove", param_hint="--delete")
        with options.reading(db) as registry:
            return _print(registry, registry.tags()[::-1], json)
    with options.changing(db) as registry:
        if delete:
            registry.untag(name, note=note)
            return output.result({"deleted": name}, f"Removed the tag {name}.", json)
        event = registry.tag(name, note=note)
        text = f"Tagged {name}: --at {name} serves this from now on."
        output.result(_as_json(registry, event), text, json)


def diff(
    name: Annotated[str, options.argument("TAG")],
    other: Annotated[str | None, options.argument("OTHER")] = None,
    db: options.Db = options.DEFAULT_DB,
    json: options.Json = False,
) -> None:
    """List the tasks that are served differently since a tag."""
    with options.reading(db) as registry:
        changes = registry.diff(name, other)
    if json:
        output.print_json_list(
            {"workload": x.workload_name, "workload_hash": x.workload_hash, "target": x.target}
            | {"before": x.before and output.record_json(x.before)}
            | {"after": x.after and output.record_json(x.after)}
            for x in changes
        )
    elif changes:
        rows = [
            [x.workload_name, _served(x.before), _served(x.after), _run(x.after), x.target]
            for x in changes
        ]
        headers = "workload", f"at {name}", f"at {other}" if other else "now", "run", "target"
        output.print_table(headers, rows, wrap=("workload", "target"))
    else:
        output.say(f"Everything is served as at {name}.")


def revert(
    run: Annotated[str, options.argument("RUN")],
    db: options.Db = options.DEFAULT_DB,
    undo: Annotated[bool, typer.Option("--undo", help="Serve its records again.")] = False,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Stop serving what a run stored."""
    with options.changing(db) as registry:
        event = registry.revert(run.lower(), undo=undo, note=note)
        text = f"{'Restored' if undo else 'Reverted'} the {event.kind} {event.id[:8]}"
        output.result(_as_json(registry, event), f"{text} ({described(event, registry)}).", json)


def rename(
    workload: Annotated[str, options.argument("WORKLOAD")],
    name: Annotated[str, options.argument("NAME")],
    db: options.Db = options.DEFAULT_DB,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Change the name under which a workload is listed."""
    with options.changing(db) as registry:
        digest, *others = map(str, options.workload_hashes(registry, workload, None))
        if others:
            hashes = ", ".join(each[:12] for each in (digest, *others[:9]))
            raise RegistryError(f"{workload!r} stands for several workloads. Give a hash: {hashes}")
        registry.rename(digest, name, note=note)
    text = f"Renamed {digest[:12]} to {name}."
    output.result({"workload_hash": digest, "name": name}, text, json)


def delete(
    workload: Annotated[str, options.argument("WORKLOAD")],
    db: options.Db = options.DEFAULT_DB,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Stop serving and listing a workload's records."""
    with options.changing(db) as registry:
        hashes = options.workload_hashes(registry, workload, None)
        found = [_as_json(registry, registry.delete(str(x), note=note)) for x in hashes]
    lines = (f"Deleted {x['what']}. `tunebook revert {x['id'][:8]}` undoes that." for x in found)
    output.result(found, "\n".join(lines), json)


def _as_json(db: Registry, event: Event) -> dict[str, Any]:
    names = "id", "kind", "subject", "created", "user", "host", "note"
    return {name: getattr(event, name) for name in names} | {"what": described(event, db)}


def _print(db: Registry, events: Sequence[Event], json: bool) -> None:
    if json:
        return output.print_json_list(_as_json(db, event) for event in events)
    if not events:
        return output.say("There is nothing to list.")
    rows = [
        [
            x.id[:8],
            f"{x.created:%Y-%m-%d %H:%M}",
            f"{x.user}@{x.host}" if x.user else "-",
            f"{x.kind} {described(x, db)}",
            x.note or "",
        ]
        for x in events
    ]
    output.print_table(("id", "when (UTC)", "who", "what", "note"), rows, wrap=("what", "note"))


def _served(record: Record | None) -> str:
    if record is None:
        return "nothing"
    text = f"{record.id[:8]} {'pinned' if record.pinned else output.duration(record.seconds)}"
    return (
        f"{text}, error {stored_models.error_text(record)}" if record.dialect == "model" else text
    )


def _run(record: Record | None) -> str:
    return record.run[:8] if record and record.run else "-"
