"""A cell's Dockerfiles, and the committed `images/<cell>/` folders.

The build uses this same text, so the committed files are what really runs.
"""

import functools
import json
import re
from pathlib import Path

import jinja2

from torchkiln.errors import InputError
from torchkiln.files import write_text
from torchkiln.matrix.mirrors import BUILT_IN_MIRRORS, Mirror
from torchkiln.matrix.model import Cell, Matrix
from torchkiln.matrix.project import Project

LABEL_PREFIX = "io.torchkiln"
_RUN_SETTINGS = "run.json"
CODE_FOLDER, CUDA_HOME = "/opt/app", "/opt/cuda"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "PIP_CERT")
"""Python's libraries each bring certificates of their own."""

_HUB_KERNELS = ("quantization-bitsandbytes", "rwkv", "yoso", "mra", "cv-utils")
_NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "0",
    "LOCAL_KERNELS": ":".join(f"kernels-community/{name}=/hub-kernels-are-off" for name in _HUB_KERNELS),
}
"""As the entry point sets them. `docker exec`, and a pod's own `command`, bypass it."""


def dockerfile_quote(text: str) -> str:
    """`text` as one Dockerfile word, with nothing in it expanded."""
    if re.search(r"[\x00-\x1f]", text):
        raise InputError(f"{text!r} has a line break or a control character.", "remove it from the matrix.")
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'


@functools.cache
def _templates(folder: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["literal"] = dockerfile_quote
    return templates


def dockerfiles(project: Project, cell: Cell) -> dict[str, str]:
    """By kind. The last Dockerfile of each flavor is `image-FLAVOR`."""
    matrix = project.matrix

    def render(kind: str, **values: object) -> str:
        template = _templates(project.templates).get_template(f"Dockerfile.{kind}.j2")
        return template.render(image=matrix.image, cell=cell, **values)

    kinds = ["debs", "python", "wheels", "programs", "stack"] + ([] if matrix.image.base else ["bootstrap"])
    kinds += ["nvcc"] if cell.can_have_nvcc else []
    texts = {kind: render(kind) for kind in kinds}
    texts["base"] = render("base", entry_point=["tini", "--", "kiln-entry"] if cell.has_runtime else ["tini", "--"])
    for flavor in matrix.flavors:
        values = {"tag": matrix.tag(cell, flavor), "labels": _labels(matrix, cell, flavor)}
        texts[f"image-{flavor}"] = render("image", environment=_environment(matrix, cell, flavor), **values)
    return texts


def _labels(matrix: Matrix, cell: Cell, flavor: str) -> dict[str, str]:
    # These texts, spelling included, are part of every image's digest.
    oci = {
        "title": matrix.image.name,
        "description": f"PyTorch {cell.torch} on CUDA {cell.cuda} with Python {cell.python}, {flavor} flavour",
        "version": f"{cell.name}-{flavor}",
        "source": matrix.image.source,
        "base.name": matrix.image.base,
    }
    labels = {f"org.opencontainers.image.{key}": value for key, value in oci.items() if value}
    return labels | {f"{LABEL_PREFIX}.cell": cell.name, f"{LABEL_PREFIX}.flavor": flavor}


def image_mirrors(matrix: Matrix) -> dict[str, Mirror]:
    """The profiles that the image knows: the public ones, and the one that the matrix sets it to."""
    profiles = {name: profile for name, profile in BUILT_IN_MIRRORS.items() if profile != Mirror()}
    if name := matrix.image.mirror:
        known = profiles | matrix.mirrors
        if name not in known:
            raise InputError(
                f"image.mirror names {name!r}, which is not a mirror profile.", f"use one of {', '.join(known)}."
            )
        if re.search(r"\$\{|\?|://[^/\s\"]*@", known[name].model_dump_json()):
            raise InputError(
                f"image.mirror would put the credentials of the profile {name} into the image.",
                "give the image a profile without credentials or variables, and keep this one for --mirror.",
            )
        profiles[name] = known[name]
    return profiles


def _environment(matrix: Matrix, cell: Cell, flavor: str) -> dict[str, str]:
    environment = _NO_HUB_KERNELS | ({"PYTHONPATH": CODE_FOLDER} if matrix.image.code else {})
    if matrix.flavor(flavor).mamba:
        environment["MAMBA_ROOT_PREFIX"] = "/opt/conda"
    if matrix.asks_for_nvcc(flavor) and cell.can_have_nvcc:
        environment["CUDA_HOME"] = CUDA_HOME
    if name := matrix.image.mirror:
        image_mirrors(matrix)  # raises for an unknown profile, or one with credentials
        environment["KILN_MIRROR"] = name
    if matrix.image.ca_certificates:
        environment |= dict.fromkeys(_CA_VARIABLES, CA_BUNDLE)
    return environment | matrix.image.env


def _rendered_files(project: Project) -> dict[Path, str]:
    files: dict[Path, str] = {}
    for cell in project.matrix.cells:
        folder = project.images / cell.name
        files |= {folder / f"Dockerfile.{kind}": text for kind, text in dockerfiles(project, cell).items()}
        files[folder / _RUN_SETTINGS] = json.dumps(project.matrix.run.model_dump(), indent=2) + "\n"
    return files


def _orphaned_files(project: Project, expected: dict[Path, str]) -> list[Path]:
    """Only files that `render` wrote: the folder may hold a user's own too."""
    rendered = [
        file
        for file in project.images.glob("*-cuda*/Dockerfile.*")
        if file.read_bytes().startswith(b"# Rendered by `torchkiln render`")
    ]
    return sorted({*rendered, *project.images.glob(f"*-cuda*/{_RUN_SETTINGS}")} - set(expected))


def outdated_files(project: Project) -> list[Path]:
    expected = _rendered_files(project)
    changed = [path for path, text in expected.items() if not path.is_file() or path.read_text("utf-8") != text]
    return changed + _orphaned_files(project, expected)


def write_rendered(project: Project) -> list[Path]:
    """The files that had to change."""
    expected, changed = _rendered_files(project), outdated_files(project)
    for path in changed:
        if path in expected:
            write_text(path, expected[path])
        else:
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
    return changed
