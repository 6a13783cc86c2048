"""The matrix's run settings as arguments of `docker run`."""

import csv
import io
from pathlib import Path

from torchkiln.matrix.run_settings import RunSettings

WORKSPACE = "/workspace"
BUCKET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED"),
)
"""Object storage variables to pass on. Those that name a file are omitted: the container lacks the file."""
NO_SELINUX = "label=disable"
"""Without this, a Podman container can open neither the GPUs nor the user's folders unless they are relabeled."""


def bind(source: Path | str, target: str, *, read_only: bool = False) -> str:
    """Docker reads this value as a CSV row, so a path may hold commas, colons and quotes."""
    row = io.StringIO()
    fields = ["type=bind", f"source={source}", f"target={target}", *(["readonly"] if read_only else [])]
    csv.writer(row, lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"


def limits(settings: RunSettings) -> list[str]:
    ulimits = [f"--ulimit={name}={value}" for name, value in settings.ulimits.items()]
    return [f"--shm-size={settings.shm_bytes // 1024}k", *ulimits, f"--stop-timeout={settings.stop_timeout}"]


def gpus(settings: RunSettings, *, podman: bool = False) -> list[str]:
    if not settings.gpus:
        return []
    # Podman before 5 accepts --gpus and ignores it.
    return [f"--device={name}" for name in cdi_devices(settings)] if podman else [f"--gpus={settings.gpus}"]


def cdi_devices(settings: RunSettings) -> list[str]:
    return [f"nvidia.com/gpu={name}" for name in (["all"] if settings.gpus == "all" else range(settings.gpus))]
