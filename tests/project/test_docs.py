"""The examples in the README and the manual run, and pass a type check."""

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
SCRIPTS = sorted((ROOT / "docs/examples").rglob("*.py"))

# Added to the project's settings, which every other module must keep for mypy's cache to serve.
# The examples get mypy's default strictness, except that the bodies of all functions are checked.
MYPY_OVERRIDES = """
[[tool.mypy.overrides]]
module = {examples}
disallow_any_generics = false
disallow_incomplete_defs = false
disallow_subclassing_any = false
disallow_untyped_calls = false
disallow_untyped_decorators = false
disallow_untyped_defs = false
warn_return_any = false
# torchvision is in another environment, and some libraries have no types. A run finds a bad import.
disable_error_code = ["import-not-found", "import-untyped"]
"""


def code_of(page):
    """The Python blocks of a page, each on the lines that it has in the page."""
    parts = BLOCK.split(page.read_text())
    parts[::2] = ["\n" * (prose.count("\n") + 1) for prose in parts[::2]]
    return "".join(parts)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    printed = run_python(tmp_path / "page.py", cwd=tmp_path)
    assert [shown for shown in PRINTED.findall(page.read_text()) if shown not in printed] == []


@pytest.mark.parametrize(
    "script", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda p: p.name
)
def test_an_example_trains(script):
    losses = [float(loss) for loss in re.findall(r"\bloss (\d+\.\d+)", run_python(script))]
    assert losses[-1] < losses[0] / 2


def test_all_examples_pass_mypy(tmp_path):
    """An error in `rows_md.py` is on the line of that number in `rows.md`."""
    modules = [tmp_path / f"{page.stem}_md.py" for page in PAGES]
    for module, page in zip(modules, PAGES, strict=True):
        module.write_text(code_of(page))
    files, settings = [*modules, *SCRIPTS], tmp_path / "pyproject.toml"
    overrides = MYPY_OVERRIDES.format(examples=[file.stem for file in files])
    settings.write_text((ROOT / "pyproject.toml").read_text() + overrides)
    printed = run_python("-m", "mypy", "--config-file", settings, *files, timeout=550)
    assert f"no issues found in {len(files)} source files" in printed
