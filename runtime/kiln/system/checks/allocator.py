"""Does the GPU work with these allocator options? vGPU profiles do not support expandable segments."""

from collections.abc import Mapping

from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.gpu_compute import IMPORT_SECONDS, SECONDS_FOR_EACH_DEVICE
from kiln.system.machine import isolation


def allocation_failure(device: str, variables: Mapping[str, str]) -> str | None:
    """Runs in a child process, since torch reads the options once per process and can abort on bad ones."""
    seconds = IMPORT_SECONDS + SECONDS_FOR_EACH_DEVICE
    try:
        isolation.call("kiln.system.checks.trials.allocation:run", device, dict(variables), seconds=seconds)
    except isolation.ChildFailed as error:
        return gist(str(error))
    return None
