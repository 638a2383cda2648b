"""Workload files: one spec a line, optionally as `name: spec`, or one workload's JSON."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from registry.errors import SpecError, WorkloadError
from registry.files import replacing
from registry.workload.workload import Workload

__all__ = ["read_workloads", "write_workloads"]

MAX_FILE_BYTES = 64 * 2**20
MAX_LINE = 8_000_000
MAX_WORKLOADS = 100_000
_MISTAKES_SHOWN = 50

# Byte order marks turn up inside files that were joined; Ctrl-Z ends some from Windows.
_INVISIBLE = str.maketrans("", "", "\ufeff\u200b\x1a")


class ListedWorkload(Workload):
    """A workload that knows its `file:line`, for mistakes that show only once it has sizes."""

    place = ""


def read_workloads(path: str | os.PathLike[str]) -> list[Workload]:
    """Every workload in the file, in order. One `SpecError` lists the mistakes by line."""
    entries = list(itertools.islice(_entries(_text(path)), MAX_WORKLOADS + 1))
    if len(entries) > MAX_WORKLOADS:
        raise SpecError(f"{path} has over {MAX_WORKLOADS:,} workloads; split it")
    workloads: list[Workload] = []
    mistakes: list[str] = []
    for number, line in entries:
        if len(mistakes) == _MISTAKES_SHOWN:
            mistakes.append(f"{path}:{number}: too many mistakes; the rest is not checked")
            break
        try:
            workloads.append(workload := _read_line(line))
            workload.place = f"{path}:{number}"
        except WorkloadError as error:
            mistakes.append(f"{path}:{number}: {error}")
    if mistakes:
        raise SpecError("\n".join(mistakes))
    return workloads


def write_workloads(path: str | os.PathLike[str], workloads: Iterable[Workload]) -> None:
    """Write a file that `read_workloads` reads back, with specs where they say everything."""
    text = "".join(_line(workload) + "\n" for workload in workloads)
    try:
        with replacing(Path(path)) as scratch:
            scratch.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SpecError(f"cannot write {path}: {error.strerror}") from None


def _entries(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").translate(_INVISIBLE)
    number, position = 1, 0
    for line in re.finditer(r"^[^\S\n]*+[^#\s].*", text, re.MULTILINE):
        number, position = number + text.count("\n", position, line.start()), line.start()
        yield number, line[0].strip()


def _read_line(line: str) -> ListedWorkload:
    if len(line) > MAX_LINE:  # Parsed, JSON takes up to thirty times its length.
        raise SpecError(f"this line is longer than {MAX_LINE:,} characters")
    if line.startswith("{"):
        try:
            fields, end = json.JSONDecoder().raw_decode(line)
        except (ValueError, RecursionError) as error:
            raise SpecError(f"this is not one whole JSON object: {error}") from None
        if line[end:].lstrip()[:1] not in ("", "#"):
            raise SpecError("something follows the JSON object; give each workload its own line")
        return ListedWorkload.from_json(fields)
    name, colon, spec = line.partition("#")[0].rpartition(":")
    if name.count("[") > name.count("]"):  # The colon is a slice, which the spec's reader explains.
        return ListedWorkload.parse(name + colon + spec)
    if any("\udc80" <= character <= "\udcff" for character in name + spec):
        raise SpecError("this line is not UTF-8; save the file as UTF-8 or UTF-16")
    return ListedWorkload.parse(spec, " ".join(name.split()) or None)


def _line(workload: Workload) -> str:
    for line in (workload.spec, f"{workload.name}: {workload.spec}") if workload.spec else ():
        try:
            again = _read_line(line)
        except WorkloadError:
            continue
        if again == workload and again.name == workload.name:
            return line
    return workload.to_json()


def _text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SpecError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    encoding = json.detect_encoding(data)
    if encoding == "utf-8" and b"\0" in data:  # A name may start a file in any script.
        encoding = json.detect_encoding(data[-4:])
    try:
        # Bytes that are not UTF-8 do no harm in a comment, so each line answers for its own.
        text = data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "strict")
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not valid {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise SpecError(f"{path} is not a text file; a workload file has one spec a line")
    return text
