"""Is this build of torch compatible with the GPUs and the driver?"""

from collections.abc import Sequence

from kiln.system.checks.finding import Finding
from kiln.system.machine import Gpu
from kiln.system.manifest import Build, Version, parse_version

CHECK = "fit"


def check_compatibility(build: Build, gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build] = ()) -> Finding:
    """`driver` is None when its version sets no limit. `cells` are the images to choose another from, best first."""
    subject = "this image" if build.image else f"torch {build.torch}"
    unsupported = [gpu for gpu in gpus if not _has_kernels(build, gpu)]
    if not unsupported and _accepts_driver(build, driver):
        return Finding(CHECK, "ok", f"{subject} (CUDA {build.cuda}) is compatible with the GPUs and the driver.")
    if unsupported:
        gpu = unsupported[0]
        known = ", ".join(_dotted(architecture) for architecture in build.architectures)
        reason = f"the GPU has compute capability {_dotted(gpu.capability)}, and torch was built for {known}"
    else:
        gpu = gpus[0]
        reason = f"CUDA {build.cuda} needs driver {build.min_driver} or later, and this machine has {driver}"
    fix = _fix(gpus, driver, cells, driver_would_do=not unsupported)
    return Finding(CHECK, "error", f"{subject} cannot use the {gpu.name}: {reason}.", fix)


def _fix(gpus: Sequence[Gpu], driver: str | None, cells: Sequence[Build], *, driver_would_do: bool) -> str:
    for_these_gpus = [cell for cell in cells if all(_has_kernels(cell, gpu) for gpu in gpus)]
    working = next((cell for cell in for_these_gpus if _accepts_driver(cell, driver)), None)
    if working:
        return f"use {working.image}, or upgrade the driver." if driver_would_do else f"use {working.image}."
    if driver_would_do:
        return "upgrade the driver, or use a torch built for an older CUDA."
    if for_these_gpus:
        return f"upgrade the driver to {for_these_gpus[0].min_driver} or later, and use {for_these_gpus[0].image}."
    if len({gpu.capability for gpu in gpus}) > 1:
        return "select GPUs of one architecture with CUDA_VISIBLE_DEVICES, or use a torch built for all of them."
    return f"use a torch built for compute capability {_dotted(gpus[0].capability)}."


def _has_kernels(build: Build, gpu: Gpu) -> bool:
    """A binary runs on a GPU of the same major version and an equal or higher minor."""
    return any(built[0] == gpu.capability[0] and built <= gpu.capability for built in build.architectures)


def _accepts_driver(build: Build, driver: str | None) -> bool:
    try:
        return driver is None or parse_version(driver) >= parse_version(build.min_driver)
    except ValueError:
        return True  # an unknown format proves nothing; the forward and backward pass will decide


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
