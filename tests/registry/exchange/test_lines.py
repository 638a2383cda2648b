"""Files as people save them, damaged lines, and the limits."""

import gzip
import json

import pytest

from registry.errors import RegistryError
from registry.exchange import lines

VALUES = [{"i": "größe"}, [1, [2]], {"type": "end"}]
CLEAN = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32-le": CLEAN.encode("utf-32-le"),
    "nuls-first": b"\0" * 9 + CLEAN.encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "padded": CLEAN.replace("\n", " \t\n\n  # remark\n// more\n\ufeff").encode() + b"\0\0\x1a",
    "no-last-newline": CLEAN.strip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "log"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return [(item.line, item.fault or item.value) for item in lines.read(path)]

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_values(form, read):
    assert [value for _, value in read(SAVED[form])] == VALUES


def test_a_record_appended_to_a_cut_one_is_recovered(read):
    assert read('{"i": [1, {"i": 2}\n') == [
        (1, "cut short: it ends inside a record"),
        (1, {"i": 2}),
    ]


def test_bytes_that_are_not_text_cost_only_their_line(read):
    assert read(b'["\xe9"]\n[1]') == [(1, "not valid Unicode: save the file as UTF-8"), (2, [1])]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (lambda: '["' + "x" * lines.MAX_LINE + '"]', "longer than 8,000,000 characters"),
        (lambda: "[" + "[]," * lines.MAX_VALUES + "0]", "more than 250,000 values"),
        (lambda: "[" * 65 + "]" * 65, "nested more than 64 deep"),
        (lambda: '{"i":' * 50_000, "nested more than 64 deep"),
        (lambda: "[" + "9" * 10_000 + "]", "a number has too many digits"),
    ],
)
def test_a_line_past_a_limit_is_refused_and_the_next_is_read(line, fault, read):
    assert read(f"{line()}\n[1]\n") == [(1, fault), (2, [1])]


def test_a_line_at_the_limits_is_read(read):
    assert [type(value) for _, value in read("[" * 64 + "]" * 64)] == [list]
    assert len(read('["' + "x" * (lines.MAX_LINE - 4) + '"]\n')[0][1][0]) == lines.MAX_LINE - 4


def test_recovery_within_a_line_is_bounded(read):
    assert len(read('{"i":x' * 50_000)) < 20


def test_an_endless_line_and_a_cut_archive_end_the_file(read, monkeypatch):
    with pytest.raises(RegistryError, match="gzip"):
        read(SAVED["gzip"][:-12])
    monkeypatch.setattr(lines, "_HOPELESS_LINE", lines.MAX_LINE + 1)
    with pytest.raises(RegistryError, match="far longer"):
        read(gzip.compress(b"x" * (lines.MAX_LINE + (3 << 20)), 1))
