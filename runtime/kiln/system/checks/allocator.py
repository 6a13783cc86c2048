"""Does the card work under the allocator's options? vGPU profiles lack what expandable segments need."""

from collections.abc import Mapping

from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.gpu_compute import IMPORT_SECONDS, SECONDS_FOR_EACH_DEVICE
from kiln.system.machine import isolation


def allocation_failure(device: str, variables: Mapping[str, str]) -> str | None:
    """In a child, since torch reads the options once a process, and can abort on bad ones."""
    seconds = IMPORT_SECONDS + SECONDS_FOR_EACH_DEVICE
    try:
        isolation.call("kiln.system.checks.trials.allocation:run", device, dict(variables), seconds=seconds)
    except isolation.ChildFailed as error:
        return gist(str(error))
    return None
