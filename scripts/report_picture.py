"""Photograph the report of a registry, for the README."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tuner
from registry import TunebookError
from scripts.browser import Browser, find_chromium


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("scripts/report-picture", description=__doc__)
    parser.add_argument("registry", help="a path or a URL")
    parser.add_argument("-o", "--output", type=Path, help="default: docs/report.png")
    parser.add_argument("--select", metavar="NAME", help="the workload to show in detail")
    parser.add_argument("--view", choices=("models", "workloads", "families", "failures"))
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--height", type=int, default=800)
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args(argv)
    picture = options.output or Path(__file__).parents[1] / "docs" / "report.png"
    program = find_chromium()
    if program is None:
        parser.exit(1, "error: install Chromium, or name it in $CHROMIUM\n")

    with tempfile.TemporaryDirectory() as folder, Browser(program) as browser:
        page = Path(folder, "report.html")
        try:
            tuner.write_report(options.registry, page)
        except TunebookError as error:
            parser.exit(1, f"error: {error}\n")
        browser.open(page, width=options.width, height=options.height, dark=options.dark)
        if options.select:
            row = f"rows.find((row) => row.name === {json.dumps(options.select)})"
            if not browser.evaluate(f"Boolean({row})"):
                parser.exit(1, f"error: no workload is named {options.select!r}\n")
            browser.evaluate(f"select({row}); document.activeElement.blur(); scrollTo(0, 0)")
        if options.view:
            browser.evaluate(f"document.querySelector('[data-view={options.view}]').click()")
        picture.write_bytes(browser.screenshot())
    print(f"Wrote {picture} ({picture.stat().st_size // 1000} kB).")


if __name__ == "__main__":
    main()
