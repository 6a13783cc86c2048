"""`python -m benchmarks.speed --docs` can write its tables into the manual."""

import shutil
from pathlib import Path

from benchmarks.speed.table import write_into
from tests.docs.pages import ROOT


def test_a_table_replaces_the_one_before_or_gets_a_new_section(tmp_path):
    page = Path(shutil.copy(ROOT / "docs/concepts/benchmarks.md", tmp_path))
    tables = page.read_text().count("<!-- end -->")
    for table in ("| stale |", "| fresh |"):
        for work in ("resnet18", "unmeasured"):
            write_into(page, work, table)
    text = page.read_text()
    assert "<!-- resnet18 -->\n| fresh |\n<!-- end -->" in text
    assert text.endswith("\n\n### unmeasured\n\n<!-- unmeasured -->\n| fresh |\n<!-- end -->\n")
    assert text.count("<!-- end -->") == tables + 1
