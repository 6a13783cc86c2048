"""The GPUs as torch.cuda describes them, for when NVML cannot. Only a child process imports this."""

import os
from typing import Any

import torch


def describe() -> list[dict[str, Any]]:
    torch.cuda.init()  # raises with CUDA's reason, where device_count() would only say 0
    return [_gpu(index) for index in range(torch.cuda.device_count())]


def _gpu(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    try:
        free, _ = torch.cuda.mem_get_info(index)
    except RuntimeError:  # a GPU that is full or taken must not hide the others
        free = 0
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {
        "name": properties.name,
        # Older torch gives no UUID. This selects the GPU in CUDA_VISIBLE_DEVICES just as well.
        "uuid": selection.split(",")[index].strip() if selection else str(index),
        "capability": (properties.major, properties.minor),
        "total_bytes": properties.total_memory,
        "free_bytes": free,
        "processes": [],
    }
