"""The flags that the benchmarks of whole models share."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from registry import Registry


def add_tuning_options(parser: argparse.ArgumentParser, seconds: float, rounds: int = 7) -> None:
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="of tuning, for each; 0 only reads --db"
    )
    parser.add_argument("--db", help="keep the records in this file, and reuse them")
    parser.add_argument("--rounds", type=int, default=rounds)


def add_model_options(parser: argparse.ArgumentParser, seconds: float, rounds: int = 7) -> None:
    add_tuning_options(parser, seconds, rounds)
    parser.add_argument("--layers", action="store_true", help="print each layer's time")


@contextlib.contextmanager
def registry_in_scratch(args: argparse.Namespace) -> Iterator[tuple[Registry, Path]]:
    """That of `--db` or else a new one, and a folder that lasts as long."""
    with tempfile.TemporaryDirectory() as folder, Registry(args.db or Path(folder, "all.db")) as db:
        yield db, Path(folder)
