"""The files of the cache: damage, races, permissions, size, and a compiler that changes."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from registry.errors import ArgumentError
from tuner.runtime import cache

A, B = cache.key("a"), cache.key("b")


@pytest.fixture(autouse=True)
def entries(empty_cache):
    return empty_cache / "code"


def is_stored(name):
    return cache.fetch(name, lambda: b"made again") != b"made again"


def test_what_is_made_once_is_found_again(entries):
    assert [cache.fetch(A, lambda: b"first"), cache.fetch(A, lambda: b"second")] == [b"first"] * 2
    assert os.listdir(entries) == [A]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: b"",
        lambda content, other: content[:-1],
        lambda content, other: content + b"\0",
        lambda content, other: content[:40] + bytes([content[40] ^ 1]) + content[41:],
        lambda content, other: bytes(len(content)),
        lambda content, other: other,
    ],
    ids=["empty", "cut", "longer", "one bit", "zeros", "another entry"],
)
def test_a_damaged_entry_is_rebuilt(entries, damage):
    cache.fetch(A, lambda: b"first" * 9)
    cache.fetch(B, lambda: b"other")
    (entries / A).write_bytes(damage((entries / A).read_bytes(), (entries / B).read_bytes()))
    assert [cache.fetch(A, lambda: b"second"), cache.fetch(A, lambda: b"third")] == [b"second"] * 2


def test_racing_writers_and_trimmers_see_only_whole_entries(entries, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_CACHE_MB", "1")

    def fetch(n):
        content = random.Random(n % 9).randbytes(200_000)
        return cache.fetch(cache.key(n % 9), lambda: content) == content

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(fetch, random.Random(0).sample(range(100), 100)))
    assert not list(entries.glob("*.tmp"))


def test_the_size_is_bounded_and_what_is_in_use_stays(entries, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_CACHE_MB", "1")
    cache.fetch(A, lambda: b"in use")
    (entries / "notes.txt").write_text("not ours")
    (abandoned := entries / f"{B}.{'0' * 16}.tmp").write_text("cut")
    os.utime(abandoned, (0, 0))
    for n in range(1, 40):
        cache.fetch(cache.key(n), lambda: os.urandom(100_000))
        os.utime(entries / cache.key(n), (n, n))  # File times are too coarse to order these.
        assert is_stored(A)
        assert sum(path.stat().st_size for path in entries.iterdir()) <= 1 << 20
    assert (entries / "notes.txt").exists() and not abandoned.exists()
    assert is_stored(cache.key(39)) and not is_stored(cache.key(1))


def test_a_folder_that_others_control_is_neither_read_nor_written(entries, monkeypatch):
    cache.fetch(A, lambda: b"first")
    entries.chmod(0o777)
    assert not is_stored(A) and not is_stored(B)
    entries.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not is_stored(A) and not is_stored(B)
    assert os.listdir(entries) == [A] and is_stored(A)


def test_a_folder_that_cannot_be_made_or_written_is_no_error(entries, tmp_path, monkeypatch):
    cache.fetch(A, lambda: b"first")
    (entries / B).mkdir()
    assert cache.fetch(B, lambda: b"made") == b"made"
    assert sorted(os.listdir(entries)) == sorted([A, B])
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNEBOOK_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not is_stored(A)


def test_settings(entries, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_CACHE_MB", "0")
    assert not is_stored(A) and not entries.parent.exists()
    monkeypatch.setenv("TUNEBOOK_CACHE_MB", "lots")
    with pytest.raises(ArgumentError, match="TUNEBOOK_CACHE_MB must be a whole number"):
        is_stored(A)
    monkeypatch.delenv("TUNEBOOK_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/someone")
    for xdg, expected in [("/xdg", "/xdg"), ("relative", "/home/someone/.cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert cache.location() == Path(expected, "tunebook")


def test_an_edited_compiler_has_other_keys_and_a_stale_one_stores_nothing(tmp_path, monkeypatch):
    known = {path.name for path in cache._source_files()}
    assert known >= {"codegen.py", "entry.ll", "driver.py", "winograd.py", "target.py"}
    source = tmp_path / "pass.py"
    monkeypatch.setattr(cache, "_source_files", lambda: [source])
    monkeypatch.setattr(cache, "_compiler", cache._compiler.__wrapped__)
    source.write_text("x = 1")
    before = cache.key("a")
    source.write_text("x = 2")
    assert cache.key("a") != before
    cache.fetch(A, lambda: b"made by the compiler as it was imported")
    assert not is_stored(A)
