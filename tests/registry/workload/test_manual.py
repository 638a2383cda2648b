"""The examples in the manual's page on workloads run as written."""

import re
from pathlib import Path

from registry.workload import ops
from registry.workload.files import read_workloads

PAGE = (Path(__file__).parents[3] / "docs" / "workloads.md").read_text("utf-8")


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return found


def test_the_python_examples():
    for block in blocks("python"):
        exec(block, {})


def test_the_workload_file(tmp_path):
    (tmp_path / "layers.txt").write_text(blocks("text")[0])
    assert [w.name for w in read_workloads(tmp_path / "layers.txt")] == ["ffn", "stem"]


def test_every_operator_is_described():
    assert [name for name in ops.__all__ if not re.search(rf"`{name}[`(]", PAGE)] == []
