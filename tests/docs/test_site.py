"""The manual builds with MkDocs, and its links and anchors lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from markdown.extensions.toc import slugify
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).resolve().parents[2]


def build_site(root, site):
    """A warning fails the build, and appears in the captured log."""
    build(load_config(str(root / "mkdocs.yml"), site_dir=str(site), strict=True))


def test_the_manual_builds_without_warnings_and_loads_nothing_from_other_hosts(tmp_path):
    build_site(ROOT, tmp_path)
    assert (tmp_path / "search/search_index.json").is_file()
    for page in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*', page.read_text()), page


@pytest.fixture
def build_page(tmp_path):
    """Builds a one-page manual with the real configuration, and returns the page's HTML."""
    root = tmp_path / "repository"
    for folder in ("docs/guides", "examples", "tools"):
        (root / folder).mkdir(parents=True)
    shutil.copy(ROOT / "tools/mkdocs_links.py", root / "tools")
    (root / "examples/task.py").write_text("import kiln\n")
    (tmp_path / "outside.txt").touch()
    config = yaml.safe_load((ROOT / "mkdocs.yml").read_text()) | {"nav": ["guides/page.md"]}
    (root / "mkdocs.yml").write_text(yaml.safe_dump(config))

    def built(markdown):
        (root / "docs/guides/page.md").write_text(f"# Page\n\n{markdown}\n")
        build_site(root, tmp_path / "site")
        return (tmp_path / "site/guides/page.html").read_text()

    return built


def test_a_linked_file_is_published_and_a_linked_folder_is_named(build_page, tmp_path):
    html = build_page("[`task.py`](../../examples/task.py#L1), [again](../../examples/task.py), [all](../../examples)")
    assert html.count('href="../repository/examples/task.py.txt"') == 2
    assert (tmp_path / "site/repository/examples/task.py.txt").read_text(encoding="utf-8-sig") == "import kiln\n"
    assert "all (<code>examples/</code> in the repository)" in html


def test_links_in_code_are_left_alone(build_page):
    assert build_page("`[a](../../gone)`\n\n```text\n[a](../../gone)\n```").count("[a](../../gone)") == 2


@pytest.mark.parametrize("target", ["../../examples/gone.py", "../../../outside.txt", "gone.md", "page.md#gone"])
def test_a_broken_link_fails_the_build(build_page, target):
    with pytest.raises(Abort):
        build_page(f"[link]({target})")


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_the_links_of_pages_outside_the_manual_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)(?:#([^)]+))?\)", page.read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", (ROOT / path).read_text())
            assert anchor in [slugify(heading, "-") for heading in headings], f"{path}#{anchor}"
