"""Runs the Python code blocks of the README and the manual. The blocks of one page share a namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if PYTHON_BLOCK.search(page.read_text("utf-8"))
]


def test_the_readme_has_an_example():
    assert ROOT / "README.md" in PAGES


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Examples may write files.
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        # Leading newlines make a traceback's line numbers those of the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)
