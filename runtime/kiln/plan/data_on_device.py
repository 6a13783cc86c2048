"""Whether the decoded images stay on the device."""

from kiln.plan.choice import Choice, given, impossible
from kiln.plan.inputs import NO_IMAGE_TASK, PlanInputs
from kiln.plan.micro_batch import spare_bytes


def data_on_device(inputs: PlanInputs) -> Choice[bool]:
    asked, needed = inputs.settings.data_on_device, inputs.workload.image_bytes
    if not needed:
        return impossible(asked, NO_IMAGE_TASK)
    if asked is False:
        return given(False)
    if failure := inputs.measurements.data_on_device_failure:
        return impossible(asked, failure)
    taken = f"the decoded images need {_size(needed)} with their workspace"
    if asked:
        # The kernel would kill a process that fills the memory, where a GPU only refuses.
        is_fatal = not inputs.gpu and needed > inputs.machine.memory_bytes / 2
        return impossible(asked, f"{taken}, over half of the memory") if is_fatal else given(True)
    if inputs.workload.epochs <= 1:
        return Choice(False, "each image is read once")
    if (spare := spare_bytes(inputs)) is None:
        return Choice(False, "the step's memory has not been measured")
    if needed > spare:
        return Choice(False, f"{taken}, and the step leaves {_size(max(0, spare))} of the memory budget")
    return Choice(True, f"{taken}, and fit beside the step")


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{-(-count // 2**20):.0f} MiB"
