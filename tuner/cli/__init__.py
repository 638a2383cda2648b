"""The `tunebook` command."""

from __future__ import annotations

from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, 1 for a failure, or 2 for wrong usage."""
    from tuner.cli.app import run

    return run(argv)
