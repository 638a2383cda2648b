"""The examples in docs/dispatch.md run, in order, as one program."""

import re

from tests.registry.dispatch.support import ROOT


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "dispatch.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 3
    namespace = {}
    exec("\n".join(examples), namespace)
    namespace["db"].close()
    assert (tmp_path / "untuned.txt").read_text().startswith("dense(f32[6,")
