"""The three inputs of the plan, and what every rule reads from them."""

from dataclasses import dataclass

from kiln.errors import MachineError
from kiln.plan.measurements import Measurements, Workload
from kiln.settings import Settings
from kiln.system.machine.info import Gpu, Machine

AMPERE = (8, 0)
"""The first cards with bf16 and TF32, and the oldest that Triton supports."""

NO_CARD = "only a GPU uses it"
NO_PROCESSES = "only worker processes use it"
NO_PICTURES = "only picture files use it"
NO_CPU = "only a run on the CPU uses it"
NO_IMAGES = "only the built-in image task uses it"
NO_COMPILING = "only torch.compile uses it"
DOES_NOT_APPLY = (NO_CARD, NO_PROCESSES, NO_PICTURES, NO_CPU, NO_IMAGES, NO_COMPILING)


@dataclass(frozen=True)
class Situation:
    machine: Machine
    settings: Settings
    measurements: Measurements

    @property
    def workload(self) -> Workload:
        return self.measurements.workload

    @property
    def gpu_index(self) -> int | None:
        asked, cards = self.settings.device, len(self.machine.gpus)
        if asked == "cpu" or (asked == "auto" and not cards):
            return None
        index = self.machine.index_of(asked)
        if index >= cards:
            raise MachineError(f"--device is {asked}, and {cards} cards are visible.", "use --device auto.")
        return index

    @property
    def gpu(self) -> Gpu | None:
        index = self.gpu_index
        return None if index is None else self.machine.gpus[index]


def capability_of(gpu: Gpu) -> str:
    return "compute capability {}.{}".format(*gpu.capability)
