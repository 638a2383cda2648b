"""Read JSON Lines as they are found in the wild, within fixed limits of size and nesting.

A file may be gzipped, and in UTF-8, UTF-16 or UTF-32 with any line ending. Blank lines and comments
that start with `#` or `//` are passed over.
"""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from registry.errors import RegistryError

MAX_LINE = 8_000_000
MAX_VALUES = 250_000
MAX_NESTING = 64
# A line this long is no accident, and may have no end.
_HOPELESS_LINE = 8 * MAX_LINE
# Each search for the next record rereads the line, so their number is bounded.
_MAX_RESTARTS = 8
_EXCERPT = 40
_RECORD_START = re.compile(
    r'\{ ?"(?:i|type|format)" ?:|\[ ?\d{1,9}, ?\[ ?\[ ?\[|\[ ?"\d{1,20}", ?"'
)
# A crash leaves NULs, joining files leaves byte-order marks, and DOS editors leave Ctrl-Z.
_PADDING = re.compile(r"[\s\0\ufeff\x1a]*")
_NEXT_LINE = re.compile(r"((?:[\s\0\ufeff\x1a]*(?:(?:#|//).*+)?\n)*+)(.*)")
_BLOCK = 4096
_UNDECODED = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"nested more than {MAX_NESTING} deep"
_decode = json.JSONDecoder().raw_decode
codecs.register_error("tunebook.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class BadLine(RegistryError):
    """One line cannot be used. The rest of its file may still be good."""


class Item(NamedTuple):
    """One JSON value and its text, or with `fault`, the start of a stretch that is not one."""

    line: int
    value: Any = None
    text: str = ""
    fault: str | None = None


def read(path: Path) -> Iterator[Item]:
    """Every value in a file. Blank lines and comments are passed over."""
    try:
        with open_text(path) as stream:
            for number, line in _lines(stream, path):
                yield from parse(number, line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RegistryError(f"cannot read all of {path}: its gzip data is bad ({error})") from None
    except OSError as error:
        raise RegistryError(f"cannot read {path}: {error.strerror}") from None


def parse(number: int, line: str) -> Iterator[Item]:
    """The values on one line: several if a newline was lost, and those after a cut record too."""
    position = _skip(line, 0)
    if len(line) > MAX_LINE:
        yield Item(number, None, line[:_EXCERPT], f"longer than {MAX_LINE:,} characters")
        return
    if line.startswith(("#", "//"), position):
        return
    if len(line) > MAX_VALUES and sum(map(line.count, ",[{")) > MAX_VALUES:
        yield Item(number, None, line[:_EXCERPT], f"more than {MAX_VALUES:,} values")
        return
    restarts = 0
    while position < len(line):
        try:
            value, end = _value_at(line, position)
        except BadLine as error:
            yield Item(number, None, line[position : position + _EXCERPT], str(error))
            restarts += 1
            following = _RECORD_START.search(line, position + 1)
            if following is None or restarts > _MAX_RESTARTS or str(error) == _TOO_DEEP:
                return
            position = following.start()
        else:
            yield Item(number, value, line[position:end])
            position = _skip(line, end)


def only_value(text: str) -> Item:
    """The single JSON value that `text` must be."""
    items = list(parse(0, text))
    if len(items) != 1 or items[0].fault or "\n" in text or "\r" in text:
        raise BadLine("the text that it carries is not one line of JSON")
    return items[0]


def moment(text: Any) -> datetime | None:
    """A plausible time in ISO 8601, or None. Without a zone it is UTC."""
    with contextlib.suppress(TypeError, ValueError):
        if 1900 < (found := datetime.fromisoformat(text)).year < 3000:
            return found if found.tzinfo else found.replace(tzinfo=UTC)
    return None


def _value_at(line: str, position: int) -> tuple[Any, int]:
    if line[position] not in "[{":
        raise BadLine("not a JSON object or array")
    try:
        value, end = _decode(line, position)
    except RecursionError:
        raise BadLine(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if line.strip() in ("[", "{"):
            raise BadLine("JSON that is spread over several lines") from None
        if error.pos >= len(line.rstrip()) or error.msg.startswith("Unterminated"):
            raise BadLine("cut short: it ends inside a record") from None
        raise BadLine(f"not valid JSON at column {error.pos + 1}") from None
    except ValueError:
        raise BadLine("a number has too many digits") from None
    if not line.isascii() and _UNDECODED.search(line, position, end):
        raise BadLine("not valid Unicode: save the file as UTF-8")
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if type(item) is dict else item for item in level)
        level = [inner for items in members for inner in items if type(inner) in (list, dict)]
        if not level:
            return value, end
    raise BadLine(_TOO_DEEP)


def _skip(line: str, position: int) -> int:
    padding = _PADDING.match(line, position)
    return padding.end() if padding else position


def _lines(stream: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines. Idle ones are passed over in bulk: a small gzip file holds millions."""
    number = 1
    while block := stream.read(_BLOCK):
        block += _rest_of_line(stream, path) + "\n"
        for found in _NEXT_LINE.finditer(block):
            number += found[1].count("\n")
            if found[2]:
                yield number, found[2]


def _rest_of_line(stream: IO[str], path: Path) -> str:
    """Without its newline. Of one that is too long, just enough to show that it is."""
    piece = line = stream.readline(MAX_LINE + 1)
    length = len(line)
    while length > MAX_LINE and piece and not piece.endswith("\n"):
        if length > _HOPELESS_LINE:
            raise RegistryError(f"{path} has a line far longer than {MAX_LINE:,} characters")
        piece = stream.readline(1 << 20)
        length += len(piece)
    return line.removesuffix("\n")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        start = data.peek(4)[:4]
        encoding = json.detect_encoding(start) if any(start) else "utf-8"  # A crash leaves NULs.
        with io.TextIOWrapper(data, encoding, "tunebook.mark") as stream:
            yield stream
