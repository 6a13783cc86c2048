"""A cell's Dockerfiles. The build uses this same text, so the committed files are what really runs."""

import functools
import re
from pathlib import Path

import jinja2

from torchkiln.errors import InputError
from torchkiln.matrix.mirrors import BUILT_IN, Mirror
from torchkiln.matrix.model import Cell, Matrix
from torchkiln.matrix.project import Project

LABEL = "io.torchkiln"
CODE, CUDA_HOME = "/opt/app", "/opt/cuda"

_HUB_KERNELS = ("quantization-bitsandbytes", "rwkv", "yoso", "mra", "cv-utils")
_NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "0",
    "LOCAL_KERNELS": ":".join(f"kernels-community/{name}=/hub-kernels-are-off" for name in _HUB_KERNELS),
}
"""As the entry point sets them. `docker exec`, and a pod's own `command`, bypass it."""


def literal(text: str) -> str:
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
    templates.filters["literal"] = literal
    return templates


def dockerfiles(project: Project, cell: Cell) -> dict[str, str]:
    """By kind. The last Dockerfile of each flavor is `image-FLAVOR`."""
    matrix = project.matrix

    def render(kind: str, **values: object) -> str:
        template = _templates(project.templates).get_template(f"Dockerfile.{kind}.j2")
        return template.render(image=matrix.image, cell=cell, **values)

    kinds = ["debs", "python", "wheels", "stack"] + ([] if matrix.image.base else ["bootstrap"])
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
    return labels | {f"{LABEL}.cell": cell.name, f"{LABEL}.flavor": flavor}


def image_mirrors(matrix: Matrix) -> dict[str, Mirror]:
    """The profiles that the image knows: the public ones, and the one that the matrix sets it to."""
    profiles = {name: profile for name, profile in BUILT_IN.items() if profile != Mirror()}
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
    environment = _NO_HUB_KERNELS | ({"PYTHONPATH": CODE} if matrix.image.code else {})
    if matrix.flavor(flavor).mamba:
        environment["MAMBA_ROOT_PREFIX"] = "/opt/conda"
    if matrix.asks_for_nvcc(flavor) and cell.can_have_nvcc:
        environment["CUDA_HOME"] = CUDA_HOME
    if name := matrix.image.mirror:
        image_mirrors(matrix)
        environment["KILN_MIRROR"] = name
    return environment
