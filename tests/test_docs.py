import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_tables_are_what_the_records_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    for path, text in runpy.run_path(ROOT / "docs/tables.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run: python docs/tables.py"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
