"""Which GPUs CUDA will see, and whether one was expected. NVML ignores CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Mapping, Sequence

from kiln.system.machine.info import Fault, Gpu

Device = Gpu | Fault


def hides_all_gpus(selection: str | None) -> bool:
    """Whether CUDA_VISIBLE_DEVICES is one of the usual ways to ask for no GPU. "NoDevFiles" is Slurm's."""
    return selection is not None and selection.strip().lower() in {"", "-1", "none", "void", "nodevfiles"}


def visible_gpus(devices: Sequence[Device], selection: str | None) -> list[Device]:
    chosen = list(devices) if selection is None else _select(devices, selection)
    # A process gets one MIG instance, and then no whole GPU.
    slices = [device for device in chosen if isinstance(device, Gpu) and device.mig_parent]
    return [slices[0]] if slices else chosen


def gpu_signs(environ: Mapping[str, str], device_files: Sequence[str]) -> tuple[str, ...]:
    signs = [f"{path} exists" for path in device_files[:1]]
    for name in ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if name in environ and not hides_all_gpus(environ[name]):
            signs.append(f"{name} is {environ[name]}")
    if environ.get("SLURM_GPUS_ON_NODE", "0") not in {"", "0"}:
        signs.append(f"SLURM_GPUS_ON_NODE is {environ['SLURM_GPUS_ON_NODE']}")
    return tuple(signs)


def _select(devices: Sequence[Device], selection: str) -> list[Device]:
    """CUDA's rules: the list ends at the first entry that names no GPU, and a repeat empties it."""
    positions: list[int] = []
    for entry in selection.split(","):
        position = _position(devices, entry.strip())
        if position is None:
            break
        if position in positions:
            return []
        positions.append(position)
    return [devices[position] for position in positions]


def _position(devices: Sequence[Device], entry: str) -> int | None:
    if number := re.match(r"\+?[0-9]+", entry):
        return int(number[0]) if int(number[0]) < len(devices) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    gpus = {position: device for position, device in enumerate(devices) if isinstance(device, Gpu)}
    if matches := [position for position, gpu in gpus.items() if gpu.uuid.startswith(entry)]:
        return matches[0] if len(matches) == 1 else None
    # The parent GPU's UUID, alone or in the older form MIG-GPU-<uuid>/<instance>/<instance>.
    parent = entry.removeprefix("MIG-").partition("/")[0]
    if not parent.startswith("GPU-"):
        return None
    return next((position for position, gpu in gpus.items() if (gpu.mig_parent or "").startswith(parent)), None)
