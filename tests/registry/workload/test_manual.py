"""The manual's workload file can be read, and its reference lists what there is."""

import re
from pathlib import Path

import pytest

from registry.schedule.primitives import PRIMITIVES
from registry.schedule.rewrites import REWRITES
from registry.target.instructions import INSTRUCTIONS
from registry.workload import ops, te
from registry.workload.files import read_workloads

DOCS = Path(__file__).parents[3] / "docs"


def test_the_workload_file(tmp_path):
    page = (DOCS / "workloads.md").read_text("utf-8")
    (tmp_path / "layers.txt").write_text(re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0])
    assert [w.name for w in read_workloads(tmp_path / "layers.txt")] == ["ffn", "stem"]


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("te", te.__all__),
        ("ops", ops.__all__),
        ("Steps", [*PRIMITIVES, *REWRITES, *(each.name for each in INSTRUCTIONS)]),
    ],
)
def test_the_reference_lists_every_name(heading, names):
    page = (DOCS / "reference" / "kernels.md").read_text("utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert [name for name in names if not re.search(rf"`{name}[`(]", section)] == []
