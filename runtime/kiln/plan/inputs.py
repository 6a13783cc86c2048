"""The three inputs of the plan, and what every rule reads from them."""

from dataclasses import dataclass

from kiln.errors import MachineError
from kiln.plan.measurements import Measurements, Workload
from kiln.settings import Settings
from kiln.system.machine.info import Gpu, Machine

AMPERE = (8, 0)
"""The first GPUs with bf16 and TF32, and the oldest that Triton supports."""

NO_GPU = "only a GPU uses it"
NO_PROCESSES = "only worker processes use it"
NO_IMAGE_FILES = "only image files use it"
NO_CPU = "only a run on the CPU uses it"
NO_IMAGE_TASK = "only the built-in image task uses it"
NO_COMPILING = "only torch.compile uses it"
NO_LANGUAGE_MODEL = "only a language model uses it"
_AS_FIRST_RELEASED = "only picture files use it"
DOES_NOT_APPLY = (
    NO_GPU,
    NO_PROCESSES,
    NO_IMAGE_FILES,
    NO_CPU,
    NO_IMAGE_TASK,
    NO_COMPILING,
    NO_LANGUAGE_MODEL,
    _AS_FIRST_RELEASED,
)
"""Reasons whose rows are hidden. Reports match them against stored summaries, so a released one must stay here."""


@dataclass(frozen=True)
class PlanInputs:
    machine: Machine
    settings: Settings
    measurements: Measurements

    @property
    def workload(self) -> Workload:
        return self.measurements.workload

    @property
    def gpu_index(self) -> int | None:
        asked, count = self.settings.device, len(self.machine.gpus)
        if asked == "cpu" or (asked == "auto" and not count):
            return None
        index = self.machine.index_of(asked)
        if index >= count:
            raise MachineError(f"--device is {asked}, and {count} GPUs are visible.", "use --device auto.")
        return index

    @property
    def gpu(self) -> Gpu | None:
        index = self.gpu_index
        return None if index is None else self.machine.gpus[index]


def capability_of(gpu: Gpu) -> str:
    return "compute capability {}.{}".format(*gpu.capability)
