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
        # Running out of RAM kills the process, whereas a GPU only raises an error.
        is_fatal = not inputs.gpu and needed > inputs.machine.memory_bytes / 2
        return impossible(asked, f"{taken}, which is over half of RAM") if is_fatal else given(True)
    if inputs.workload.epochs <= 1:
        return Choice(False, "each image is read only once")
    if (spare := spare_bytes(inputs)) is None:
        return Choice(False, "the step's peak memory has not been measured")
    if needed > spare:
        return Choice(False, f"{taken}, and the step leaves only {_size(max(0, spare))} of the memory budget")
    return Choice(True, f"{taken}, and fit in the memory budget")


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{-(-count // 2**20):.0f} MiB"
