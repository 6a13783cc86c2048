"""Does this build of torch fit the cards and the driver?"""

from collections.abc import Sequence

from kiln.system.checks.finding import Finding
from kiln.system.machine import Gpu
from kiln.system.manifest import Build, Version, parse_version

CHECK = "fit"


def check_compatibility(build: Build, gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build] = ()) -> Finding:
    """`driver` is None when its version sets no limit. `cells` are the images to choose another from, best first."""
    subject = "this image" if build.image else f"torch {build.torch}"
    strangers = [gpu for gpu in gpus if not _has_kernels(build, gpu)]
    if not strangers and _accepts_driver(build, driver):
        return Finding(CHECK, "ok", f"{subject} (CUDA {build.cuda}) fits the cards and the driver.")
    if strangers:
        gpu = strangers[0]
        known = ", ".join(_dotted(architecture) for architecture in build.architectures)
        reason = f"the card has compute capability {_dotted(gpu.capability)}, and torch was built for {known}"
    else:
        gpu = gpus[0]
        reason = f"CUDA {build.cuda} needs driver {build.min_driver} or later, and this machine has {driver}"
    fix = _fix(gpus, driver, cells, driver_would_do=not strangers)
    return Finding(CHECK, "error", f"{subject} cannot use the {gpu.name}: {reason}.", fix)


def _fix(gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build], *, driver_would_do: bool) -> str:
    for_these_cards = [cell for cell in cells if all(_has_kernels(cell, gpu) for gpu in gpus)]
    working = next((cell for cell in for_these_cards if _accepts_driver(cell, driver)), None)
    if working:
        return f"use {working.image}, or upgrade the driver." if driver_would_do else f"use {working.image}."
    if driver_would_do:
        return "upgrade the driver, or use a torch built for an older CUDA."
    if for_these_cards:
        return f"upgrade the driver to {for_these_cards[0].min_driver} or later, and use {for_these_cards[0].image}."
    if len({gpu.capability for gpu in gpus}) > 1:
        return "choose cards of one kind with CUDA_VISIBLE_DEVICES, or use a torch built for all of them."
    return f"use a torch built for compute capability {_dotted(gpus[0].capability)}."


def _has_kernels(build: Build, gpu: Gpu) -> bool:
    """A binary runs on a card of the same major version and an equal or higher minor."""
    return any(built[0] == gpu.capability[0] and built <= gpu.capability for built in build.architectures)


def _accepts_driver(build: Build, driver: str | None) -> bool:
    try:
        return driver is None or parse_version(driver) >= parse_version(build.min_driver)
    except ValueError:
        return True  # a version in some other form proves nothing, and the pass on the card will tell


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
