"""The README and the manual: their examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = sorted((ROOT / "docs" / "reference").glob("*.md"))


# The other pages' examples are run beside the tests of what they describe.
@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/workloads.md",
        "docs/schedules.md",
        "docs/pytorch.md",
        "docs/history.md",
        "docs/own-kernels.md",
    ],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)
    assert examples
    if "import torch" in examples[0]:
        pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
    exec(re.sub(r"trials=\d+", "trials=4", "\n".join(examples)), {})


def test_the_schedule_prints_as_its_page_shows(capsys):
    page = (ROOT / "docs" / "schedules.md").read_text("utf-8")
    example, printed = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    exec(example, {})
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    "page", PAGES + REFERENCE, ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_links_lead_to_pages_and_their_headings(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
