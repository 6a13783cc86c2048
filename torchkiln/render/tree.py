"""The committed `images/<cell>/` folders, and their drift from the matrix."""

import json
from pathlib import Path

from torchkiln.files import write_text
from torchkiln.matrix.project import Project
from torchkiln.render.dockerfiles import dockerfiles

_RUN_SETTINGS = "run.json"


def _expected(project: Project) -> dict[Path, str]:
    files: dict[Path, str] = {}
    for cell in project.matrix.cells:
        folder = project.images / cell.name
        files |= {folder / f"Dockerfile.{kind}": text for kind, text in dockerfiles(project, cell).items()}
        files[folder / _RUN_SETTINGS] = json.dumps(project.matrix.run.model_dump(), indent=2) + "\n"
    return files


def _left_over(project: Project, expected: dict[Path, str]) -> list[Path]:
    """Only files that `render` wrote: the folder may hold a user's own too."""
    rendered = [
        file
        for file in project.images.glob("*-cuda*/Dockerfile.*")
        if file.read_bytes().startswith(b"# Rendered by `torchkiln render`")
    ]
    return sorted({*rendered, *project.images.glob(f"*-cuda*/{_RUN_SETTINGS}")} - set(expected))


def drift(project: Project) -> list[Path]:
    expected = _expected(project)
    changed = [path for path, text in expected.items() if not path.is_file() or path.read_text("utf-8") != text]
    return changed + _left_over(project, expected)


def render(project: Project) -> list[Path]:
    """The files that had to change."""
    expected, changed = _expected(project), drift(project)
    for path in changed:
        if path in expected:
            write_text(path, expected[path])
        else:
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
    return changed
