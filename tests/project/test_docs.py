"""The examples in the README and the manual run."""

import re

import pytest

from tests.support import ROOT, run_python

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PRINTED = re.compile(r"^```text\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    text = page.read_text()
    (tmp_path / "page.py").write_text("\n".join(BLOCK.findall(text)))
    printed = run_python(tmp_path / "page.py", cwd=tmp_path)
    assert [shown for shown in PRINTED.findall(text) if shown not in printed] == []


@pytest.mark.parametrize(
    "script", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda p: p.name
)
def test_an_example_trains(script):
    losses = [float(loss) for loss in re.findall(r"\bloss (\d+\.\d+)", run_python(script))]
    assert losses[-1] < losses[0] / 2
