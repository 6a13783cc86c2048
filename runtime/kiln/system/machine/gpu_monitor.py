"""GPU utilization, memory, temperature and power, read through NVML in a child process."""

import json
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from kiln.system.machine import isolation
from kiln.system.machine.driver import NVML_SECONDS
from kiln.system.machine.info import Gpu
from kiln.system.machine.usage import GpuUsage

_SECONDS_BETWEEN_READINGS = 2


def read_gpus() -> tuple[GpuUsage, ...]:
    """Empty if the driver does not respond; `read_driver` gives the reason."""
    try:
        return tuple(GpuUsage(**gpu) for gpu in isolation.call("kiln.system.machine.nvml:usage", seconds=NVML_SECONDS))
    except isolation.ChildFailed:
        return ()


class GpuMonitor:
    """Polls these GPUs in the background, so that no caller waits for the driver."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._uuids = {gpu.mig_parent or gpu.uuid for gpu in gpus}
        self._gpus: tuple[GpuUsage, ...] = ()
        self._read_at = 0.0
        self._child = (
            isolation.start("kiln.system.machine.nvml:report_usage", _SECONDS_BETWEEN_READINGS) if gpus else None
        )
        if self._child:
            threading.Thread(target=self._listen, name="kiln-gauges", daemon=True).start()

    def latest(self) -> tuple[GpuUsage, ...]:
        return self._gpus if time.monotonic() - self._read_at < NVML_SECONDS else ()

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _listen(self) -> None:
        assert self._child and self._child.stdout
        with self._child, suppress(ValueError):
            for line in self._child.stdout:
                self._gpus = tuple(GpuUsage(**gpu) for gpu in json.loads(line) if gpu["uuid"] in self._uuids)
                self._read_at = time.monotonic()
