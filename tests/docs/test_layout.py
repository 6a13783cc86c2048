"""The pages for maintainers describe the tree as it is."""

import re
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).resolve().parents[2]
RUNTIME = ROOT / "runtime/kiln"
ARCHITECTURE = ROOT / "docs/concepts/architecture.md"


def paths_in(text):
    """Relative paths in code spans: those with a slash, or with a file's ending."""
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text))
    return [span for span in spans if re.fullmatch(r"[\w.*-]+(/[\w.*/-]*|\.(py|md|json|toml|lock|xz))", span)]


def section(page, title):
    return page.read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize("page", [ROOT / "CONTRIBUTING.md", ARCHITECTURE], ids=lambda page: page.name)
def test_every_path_that_a_page_names_exists(page):
    builder = section(page, "Packages of the builder")
    named = [(path, [ROOT / "torchkiln", ROOT]) for path in paths_in(builder)]
    named += [(path, [RUNTIME, ROOT]) for path in paths_in(page.read_text().replace(builder, ""))]
    assert len(named) > 40
    assert [path for path, bases in named if not any(any(base.glob(path)) for base in bases)] == []


def test_the_path_to_the_first_step_has_as_many_files_as_it_says():
    text = section(ROOT / "CONTRIBUTING.md", "Where things go")
    listed = paths_in("\n".join(re.findall(r"(?m)^\d\. .*", text)))
    assert len(listed) == int(re.search(r"these (\d+) files", text)[1]) <= 15


def test_the_runtime_s_packages_are_listed_in_the_order_of_their_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = next(contract["layers"] for contract in contracts if contract.get("containers") == ["kiln"])
    rows = re.findall(r"(?m)^\| (`.*?) \|", section(ARCHITECTURE, "Packages of the runtime"))
    assert [{Path(path).stem for path in paths_in(row)} for row in rows] == [set(each.split(" | ")) for each in layers]
