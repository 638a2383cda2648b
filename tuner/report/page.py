"""Put the report's data, styles and scripts into one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from contextlib import nullcontext
from importlib import resources
from pathlib import Path
from string import Template
from typing import IO, Any, Unpack

from registry.errors import ArgumentError
from registry.store import Registry
from registry.store.connection.location import Address
from registry.store.destination import require_replaceable, written_atomically
from registry.store.queries import Filters
from tuner.report.survey import survey

_SCRIPTS = (
    *("elements", "keyboard", "tables", "charts", "address"),
    *("models", "workloads", "lists", "page"),
)
_SIGNATURE = b'<meta name="generator" content="tunebook">'


def write_report(
    db: Registry | Address,
    destination: str | os.PathLike[str] | IO[str],
    *,
    overwrite: bool = False,
    **filters: Unpack[Filters],
) -> int:
    """Write what matches `filters` as a page, and return its number of models and workloads.

    An earlier report is replaced. Anything else that is in the way needs `overwrite`.
    """
    with nullcontext(db) if isinstance(db, Registry) else Registry(db, readonly=True) as opened:
        return sum(write_page(opened, destination, overwrite, filters))


def write_page(
    db: Registry, destination: str | os.PathLike[str] | IO[str], overwrite: bool, filters: Filters
) -> tuple[int, int]:
    """Returns how many models it shows, and how many workloads."""
    if isinstance(destination, str | os.PathLike):
        path = Path(os.path.expanduser(destination))
        require_replaceable(path, db.path, _is_report, overwrite)
        data = survey(db, filters)
        with written_atomically(path) as to:
            to.write_bytes(render(data).encode())
    elif hasattr(destination, "write"):
        data = survey(db, filters)
        destination.write(render(data))
    else:
        raise ArgumentError(f"a report goes to a path or a text stream, not to {destination!r}")
    return len(data["models"]), len(data["rows"])


def render(data: dict[str, Any]) -> str:
    """The page, in ASCII. Its policy lets only its own script run, and lets nothing be fetched."""
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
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


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(256)
