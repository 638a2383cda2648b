"""Put the report's data, styles and scripts into one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from string import Template
from typing import IO, Any, Unpack

from registry.errors import ArgumentError, RegistryError
from registry.store import Registry
from registry.store.backup import appearing_whole
from registry.store.location import Address
from registry.store.queries import Filters
from tuner.cli.report.survey import survey

_SCRIPTS = ("elements.js", "charts.js", "page.js")
_SIGNATURE = b'<meta name="generator" content="tunebook">'


def write_report(
    db: Registry | Address,
    destination: str | os.PathLike[str] | IO[str],
    *,
    overwrite: bool = False,
    **filters: Unpack[Filters],
) -> int:
    """Write the records that match `filters` as a page, and return its number of rows.

    An earlier report is replaced. Anything else that is in the way needs `overwrite`.
    """
    if not isinstance(db, Registry):
        with Registry(db, readonly=True) as opened:
            return write_report(opened, destination, overwrite=overwrite, **filters)
    if isinstance(destination, str | os.PathLike):
        path = Path(os.path.expanduser(destination))
        _make_way(db, path, overwrite)
        data = survey(db, filters)
        _write(path, render(data))
    elif hasattr(destination, "write"):
        data = survey(db, filters)
        destination.write(render(data))
    else:
        raise ArgumentError(f"a report goes to a path or a text stream, not to {destination!r}")
    return len(data["rows"])


def render(data: dict[str, Any]) -> str:
    """The page, in ASCII. Its policy lets only its own script run, and lets nothing be fetched."""
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    # Without "<", no stored text can end the element that holds it.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    policy = (
        f"default-src 'none'; base-uri 'none'; img-src data:; "
        f"style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    )
    page = Template(_asset("page.html"))
    return page.substitute(policy=policy, style=style, script=script, data=text)


def _asset(name: str) -> str:
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    if name.endswith(".js"):  # JavaScript reads `\xb5` and `\u2013` as Python writes them.
        return text.encode("ascii", "backslashreplace").decode()
    return text


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _make_way(db: Registry, path: Path, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise RegistryError(f"{path} is a folder: name a file, such as report.html")
    if not os.path.isfile(path):
        return
    if db.path and os.path.exists(db.path) and path.samefile(db.path):
        raise RegistryError(f"{path} is the registry itself: write the report to another file")
    if overwrite:
        return
    try:
        with path.open("rb") as file:
            opening = file.read(256)
    except OSError as error:
        raise RegistryError(f"cannot write {path}: {error.strerror}") from None
    if opening and _SIGNATURE not in opening:
        raise RegistryError(f"{path} exists: name another file, or replace it with --force")


def _write(path: Path, page: str) -> None:
    if not os.path.exists(path) or os.path.isfile(path):
        with appearing_whole(path) as scratch:
            scratch.write_bytes(page.encode())
        return
    try:  # A pipe or a device is written in place: renaming would replace it.
        path.write_bytes(page.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RegistryError(f"cannot write {path}: {error.strerror}") from None
