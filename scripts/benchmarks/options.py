"""The flags that the benchmarks of whole models share."""

from __future__ import annotations

import argparse


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--db", help="keep the records in this file, and reuse them")
    parser.add_argument("--layers", action="store_true", help="print each layer's time")
    parser.add_argument("--rounds", type=int, default=7)
