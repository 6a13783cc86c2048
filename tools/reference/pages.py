"""Puts the generated blocks between the markers of each page."""

import re
from collections.abc import Callable
from pathlib import Path

from tools.reference import commands, exit_statuses, matrix, metrics, python_api, run_folder, settings
from tools.reference.source import ROOT

FOLDER = ROOT / "docs/reference"
COMMAND = "python -m tools.reference"
PAGES: dict[str, Callable[[], dict[str, str]]] = {
    "settings.md": settings.blocks,
    "kiln.md": commands.kiln_blocks,
    "torchkiln.md": commands.torchkiln_blocks,
    "python-api.md": python_api.blocks,
    "matrix.md": matrix.blocks,
    "run-folder.md": run_folder.blocks,
    "exit-statuses.md": exit_statuses.blocks,
    "metrics.md": metrics.blocks,
}
_BLOCK = re.compile(r"<!-- generated: ([\w-]+).*?<!-- end generated -->", re.DOTALL)


def filled(page: str, blocks: dict[str, str]) -> str:
    if sorted(marked := _BLOCK.findall(page)) != sorted(blocks):
        raise ValueError(f"the page has markers for {sorted(marked)}, but the blocks are {sorted(blocks)}")
    return _BLOCK.sub(lambda match: _marked(match[1], blocks[match[1]]), page)


def stale_pages() -> dict[Path, str]:
    """The new text of each page that differs from the code."""
    current = {FOLDER / name: (FOLDER / name).read_text(encoding="utf-8") for name in PAGES}
    fresh = {path: filled(text, PAGES[path.name]()) for path, text in current.items()}
    return {path: text for path, text in fresh.items() if text != current[path]}


def _marked(name: str, block: str) -> str:
    return f"<!-- generated: {name} (edit the code, then run `{COMMAND}`) -->\n\n{block}\n\n<!-- end generated -->"
