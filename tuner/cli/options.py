"""Options that several commands share, and what their text refers to."""

from __future__ import annotations

import contextlib
import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.errors import RegistryError, SpecError, TargetError
from tuner.cli import output

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.queries import Filters

DEFAULT_DB = "tunebook.db"
Dialect = StrEnum("Dialect", "tunebook auto_scheduler meta_schedule custom")


def valued(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """An option whose value the help calls `metavar`."""
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def argument(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, hidden=True)


def how_many(help: str, *names: str) -> Any:
    return valued("N", help, *names, min=1)


Db = Annotated[str, valued("PATH|URL", "The registry.", "--db", envvar="TUNEBOOK_DB")]
At = Annotated[str | None, valued("TAG", "The registry as it was at this tag.", "--at")]
Note = Annotated[str | None, valued("TEXT", "Why, for the log.", "--note")]
Since = Annotated[str | None, valued("DATE", "From this day or time in UTC, or as 2h or 1d ago.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Forbid rewrites that mix elements, such as Winograd's.")
]
Tolerance = Annotated[
    float | None, valued("NUMBER", "The relative error to allow in outputs.", min=0)
]
Timeout = Annotated[
    float | None, valued("SECONDS", "Seconds after which a kernel counts as hung.", min=0.001)
]
Output = Annotated[str, valued("FILE", "Where to write; - is standard output.", "--output", "-o")]
Force = Annotated[bool, typer.Option("--force", help="Replace whatever is at FILE.")]
AnyName = Annotated[str | None, valued("NAME", "By name; * and ? are wildcards.")]
AnyWorkload = Annotated[str | None, argument("WORKLOAD")]
AnyTarget = Annotated[
    str | None,
    valued("TARGET", "Only this target: 'cpu' is this machine. Default: every one.", "--target"),
]
AnyDialect = Annotated[Dialect | None, typer.Option("--dialect", help="Only this compiler's.")]
Reference = Annotated[str, argument("RECORD")]


def reading(location: str, at: str | None = None) -> Registry:
    from registry.store import Registry

    if at is None:
        return Registry(location, readonly=True)
    with Registry(location, readonly=True) as registry:
        return registry.at(at)


def sources(location: str, stack: contextlib.ExitStack, at: str | None) -> list[Registry]:
    """What to dispatch from, open as long as `stack`. The default registry need not exist."""
    if location == DEFAULT_DB and at is None and not os.path.exists(location):
        output.note(f"There is no {location} yet, so these are default schedules.")
        return []
    return [stack.enter_context(reading(location, at))]


def changing(location: str) -> Registry:
    """Open for writing, where a mistyped path should not become a new registry."""
    from registry.store import Registry

    return Registry(location, create=False)


def selection(db: Registry, workload: str | None, target: str | None) -> Filters:
    """The filters that `WORKLOAD` and `--target` stand for. A slip in either is an error."""
    if target is not None:
        _check_target(db, target)
    if workload is None:
        return {"target": target}
    for filters in _readings(workload):
        if any(db.definitions(**filters)):
            return {**filters, "target": target}
    raise RegistryError(f"nothing in {db.location} matches {workload!r}: see `tunebook list`")


def workload_hashes(db: Registry, text: str | None, target: str | None) -> list[str | None]:
    """The hashes that `text` stands for, or `[None]` for all."""
    filters = selection(db, text, target)
    return [None] if text is None else [stored.hash for stored in db.definitions(**filters)]


def names(text: str) -> tuple[str, str]:
    """A name, and the pattern of the names that `--dim` makes of it, such as `ffn[n=7]`."""
    return text, f"{text}[*=*]"


def _readings(text: str) -> list[Filters]:
    from registry.store.queries import is_hash
    from registry.workload import Workload

    by_name: list[Filters] = [{"name": name} for name in names(text)]
    try:
        by_spec: Filters = {"workload": Workload.parse(text)}
    except SpecError:
        if is_hash(text.lower()):
            return [*by_name, {"workload": text.lower()}]
        # If it was meant as a spec, the last reading points out its mistake.
        return [*by_name, {"workload": text}] if "(" in text and "[" in text else by_name
    # In a name, the `*` of a product would be a wildcard.
    return [by_spec] if "*" in text else [by_spec, *by_name]


def _check_target(db: Registry, text: str) -> None:
    from registry.target import Target

    try:
        Target.parse(text)
    except TargetError:
        # Without a GPU here, `cuda` still selects; and TVM's targets have words of their own.
        if text.strip() != "cuda" and not any(db.find(target=text)):
            raise


def record_by_id(db: Registry, text: str) -> Record | None:
    """The record that `text` names, or None if it may name a workload instead."""
    from registry.store.queries import is_hash

    if not is_hash(text.lower()) or any(db.definitions(name=text)):
        return None
    try:
        return db.record(text)
    except RegistryError:
        if any(db.definitions(workload=text.lower())):
            return None
        raise


def one_record(db: Registry, text: str, target: str | None) -> Record:
    """A record by its id, or a workload's best: on `target`, its only target or this machine."""
    if record := record_by_id(db, text):
        return record
    leaders = list(db.find(top=1, **selection(db, text, target)))
    if not leaders:
        where = f" on {target}" if target else ""
        raise RegistryError(f"{text!r} has no good record{where}: see `tunebook list --history`")
    if len({leader.workload_hash for leader in leaders}) == 1 and leaders[0].dialect == "tunebook":
        wanted = leaders[0].target if len(leaders) == 1 else target or "cpu"
        if record := db.best(leaders[0].workload_hash, wanted):
            return record
    if len(leaders) == 1:
        return leaders[0]
    label = output.labels(shown := leaders[:10])
    choices = (f"\n  {r.id[:8]}  {label[r.workload_hash]}  on {r.target_name}" for r in shown)
    raise RegistryError(f"{text!r} has {len(leaders)} best records; give an id:{''.join(choices)}")
