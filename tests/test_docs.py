"""The Python blocks of each page run in order. A block followed by a `text` block must print just that."""

import re
import runpy

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys, no_budget):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, expected in BLOCK.findall(page.read_text()):
        exec(compile(code, str(page), "exec"), names)
        printed = capsys.readouterr().out
        assert not expected or printed == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_quotes_the_record_as_it_is():
    (record,) = re.findall(r"^EXP = .*$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert record in (ROOT / "minitensor/ops/math/unary.py").read_text().splitlines()


def test_the_architecture_names_files_that_exist():
    files = [path.as_posix() for folder in ("minitensor", "kernels", "tests") for path in (ROOT / folder).rglob("*.py")]
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    assert script["page"]() == script["PAGE"].read_text(), "run `make docs`"


def test_every_name_in_the_api_reference_has_a_summary():
    entries = [line for line in (ROOT / "docs/api.md").read_text().splitlines() if line.startswith("- ")]
    assert entries
    assert [line for line in entries if not re.fullmatch(r"- `[^`]+`: \S.*", line)] == [], "give each a docstring"
