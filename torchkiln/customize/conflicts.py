"""Requirements that contradict a cell's pins."""

import copy
import re
from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.customize.requirements_file import Line, RequirementsFile
from torchkiln.lock.entries import Wheel
from torchkiln.matrix.model import Cell, Platform

_FIXED = r"torch|torchvision|triton|cuda-toolkit|nvidia-(?!ml-py).*"


def applies(requirement: Requirement, cell: Cell, platform: Platform) -> bool:
    """Evaluate the requirement's marker for the image, not for the machine that builds it."""
    image = {
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": platform,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "python_version": cell.python,
        "python_full_version": f"{cell.python}.99",
    }
    return requirement.marker is None or requirement.marker.evaluate(image)


def for_cell(requirement: Requirement, cell: Cell) -> Requirement:
    """Drop the CUDA suffix: PyPI's `torch==2.14.1` is the build that PyTorch's index calls `2.14.1+cu130`."""
    if cell.index == "pytorch" or not requirement.name.lower().startswith("torch"):
        return requirement
    plain = copy.copy(requirement)
    plain.specifier = SpecifierSet(str(requirement.specifier).replace(f"+{cell.cuda_tag}", ""))
    return plain


def fixed(wheels: Iterable[Wheel]) -> list[Wheel]:
    """The wheels that define a cell: torch and CUDA. A user's requirements may change any other pin."""
    return [wheel for wheel in wheels if re.fullmatch(_FIXED, wheel.name)]


def limits(file: RequirementsFile, cell: Cell) -> list[str]:
    torch = Version(cell.torch)
    # Later torchaudio wheels do not declare which torch and CUDA they are built for.
    audio = f"torchaudio<{torch.major}.{torch.minor + 1}"
    return [*(str(for_cell(line.requirement, cell)) for line in file.constraints), audio]


def pins_of(cell: Cell, wheels: Iterable[Wheel] = ()) -> dict[str, str]:
    """Without its lock, only a cell's torch and torchvision are known."""
    build = f"+{cell.cuda_tag}" if cell.index == "pytorch" else ""
    known = {"torch": cell.torch + build, "torchvision": cell.torchvision + build}
    return known | {wheel.name: wheel.version for wheel in wheels}


def clashes(lines: Iterable[Line], cell: Cell, platform: Platform, pins: Mapping[str, str]) -> list[str]:
    """One sentence for each line that rules out a pin."""
    return [
        f"{line.where} requires {line.requirement}, and {cell.name} has {line.name}=={pins[line.name]}"
        for line in lines
        if line.name in pins
        and applies(line.requirement, cell, platform)
        and not for_cell(line.requirement, cell).specifier.contains(Version(pins[line.name]), prereleases=True)
    ]
