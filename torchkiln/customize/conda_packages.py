"""Maps the packages of conda's environment.yml to wheels, or to conda-forge's own builds."""

import re
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from torchkiln import progress
from torchkiln.clients import conda
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.store import Store
from torchkiln.customize.project_files import parse_conda_spec
from torchkiln.customize.requirements_file import RequirementLine, RequirementsFile
from torchkiln.errors import BuilderError
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import Platform

_WHEELS = {
    "pytorch": "torch",
    "pytorch-gpu": "torch",
    "pytorch-cpu": "torch",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "matplotlib-base": "matplotlib",
    "numpy-base": "numpy",
    "seaborn-base": "seaborn",
    "pytorch-cluster": "torch-cluster",
    "pyg": "torch-geometric",
    "pytorch_geometric": "torch-geometric",
    "pytorch-scatter": "torch-scatter",
    "pytorch-sparse": "torch-sparse",
    "pytables": "tables",
    "pyqt": "pyqt5",
    "msgpack-python": "msgpack",
    "brotli-python": "brotli",
    "python-graphviz": "graphviz",
    "python-tzdata": "tzdata",
    "python-xxhash": "xxhash",
}
"""Where the names differ."""
_IN_THE_IMAGE = re.compile(
    r"_.*|python_abi|pip|setuptools|wheel|cuda(?!-python).*|cudnn|nccl|pytorch-(cuda|mutex)|torchtriton|cpuonly|(no)?mkl.*"
    r"|(open)?blas|.*openmp.*|g(cc|xx).*|.*-compiler|ld_impl.*|sysroot.*|ca-certificates|openssl|ncurses|readline"
    r"|sqlite|tk|xz|zlib|bzip2|tzdata|vc\d*(_runtime)?|vs\d+_runtime|ucrt|win((32)?_.*|certstore|pty)|pywin(32|pty).*"
)
"""Python, torch and the base system bring these, or they are another system's."""


def with_conda_mapped(
    file: RequirementsFile, path: Path, platform: Platform, mirrors: Mirrors, store: Store
) -> tuple[RequirementsFile, list[str]]:
    """The file with a line for each Python package, and the specs of the programs that come from conda-forge."""
    if not file.conda:
        return file, []
    specs = dict(map(parse_conda_spec, file.conda))
    left_out = list(filter(_IN_THE_IMAGE.fullmatch, specs))
    names = [name for name in specs if name not in (*left_out, *_WHEELS)]
    try:
        native = try_mirrors(mirrors.addresses("conda"), lambda url: conda.native_packages(names, platform, url, store))
    except ClientError as failure:
        cause = f"cannot look up the packages of {path} on conda-forge:\n{failure.tail()}"
        raise BuilderError(cause, "check the network, or use --mirror.") from None
    # `conda env export` pins the libraries under its Python packages too. A wheel holds its own.
    exported = {parse_conda_spec(spec)[0] for spec in file.conda if re.search(r"[\w*]=[^=]*[\w*]=\w", spec)}
    left_out += [name for name in sorted(native) if name.startswith("lib") and name in exported]
    programs = [name + ("" if name in exported else specs[name]) for name in sorted(native - set(left_out))]
    by_pip = {line.name for line in file.lines}
    wheels = {
        name: Requirement(_WHEELS.get(name, name) + specs[name]) for name in specs if name not in (*left_out, *native)
    }
    lines = [RequirementLine(str(path), wheel, imports=False) for wheel in wheels.values()]
    mapped = (f"{name} -> {each}" if name != each.name else str(each) for name, each in wheels.items())
    for how, listed in (("as wheels", mapped), ("from conda-forge", programs), ("left to the image", left_out)):
        if text := ", ".join(listed):
            progress.note_once(f"{path.name}, {how}: {text}")
    # pip runs after conda, and replaces its packages.
    return replace(file, lines=[*(line for line in lines if line.name not in by_pip), *file.lines], conda=[]), programs
