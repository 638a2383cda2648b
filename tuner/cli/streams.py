"""Keep the standard streams usable in any locale, and quiet once their reader has gone."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import sys

_HANDLER = "tunebook.nearest"
_NEAREST = {"µ": "u", "×": "x", "…": "...", "–": "-", "·": "*", "²": "^2"}


def prepare() -> None:
    codecs.register_error(_HANDLER, _nearest)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The command was started with it closed.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def flush() -> OSError | None:
    """Write what is buffered, and return what kept it from being written."""
    fault = None
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            fault = fault or error
            # Python flushes again as it exits, and would report the same fault with a traceback.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as sink:
                os.dup2(sink.fileno(), stream.fileno())
    return fault


def _nearest(error: UnicodeError) -> tuple[str, int]:
    """Our own few symbols get a look-alike, and other characters an escape."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end]
    return "".join(_NEAREST.get(c) or json.dumps(c)[1:-1] for c in characters), error.end
