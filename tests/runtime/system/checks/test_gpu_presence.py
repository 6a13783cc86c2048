import pytest

from kiln.system.checks.gpu import check_presence
from kiln.system.machine import Fault, FaultKind
from tests.runtime.system.checks.support import gpu, machine

BARE = {"faults": (Fault(kind=FaultKind.NO_LIBRARY),)}
ONE_GPU = {"gpus": (gpu(),), "gpu_count": 1, "driver": "580.1"}
ASKED = {"gpu_signs": ("NVIDIA_VISIBLE_DEVICES is all",)}
HIDDEN = {"gpu_count": 1, "cuda_visible_devices": "", "gpu_signs": ("/dev/nvidia0 exists",)}


@pytest.mark.parametrize(
    ("facts", "device", "level", "words"),
    [
        (BARE, "auto", "info", "no GPU found"),
        (BARE, "cuda", "error", "--device is cuda, but"),
        (BARE | ASKED, "auto", "error", "--gpus all"),
        (BARE | {"gpu_signs": ("/dev/nvidia0 exists",)}, "auto", "error", "/dev/nvidia0 exists, but"),
        (BARE | {"host_has_driver": True}, "auto", "warning", "--gpus all"),
        (BARE | {"gpu_signs": ("SLURM_GPUS_ON_NODE is 1",)}, "auto", "error", "NVIDIA_VISIBLE_DEVICES=all (Enroot"),
        ({"driver": "580.1"}, "auto", "info", "no GPU found"),
        ({"driver": "580.1"} | ASKED, "auto", "error", "the driver shows no GPU"),
        (HIDDEN, "auto", "info", "no GPU is visible"),
        (HIDDEN, "cuda:0", "error", "hides every GPU"),
        ({"gpu_count": 1, "cuda_visible_devices": "3"}, "auto", "error", "'3' selects no GPU"),
        (ONE_GPU, "cuda:0", "info", "RTX 3090, 24.0 GB of 24.0 GB free; driver 580.1"),
        (ONE_GPU, "cuda:1", "error", "use one of: cuda:0."),
        (ONE_GPU | {"faults": (Fault(kind=FaultKind.LOST, card=1),)}, "auto", "error", "GPU 1 has fallen off the bus"),
        ({"faults": (Fault(kind=FaultKind.MISMATCH),)}, "auto", "error", "driver/library version mismatch"),
    ],
)
def test_verdict(facts, device, level, words):
    (finding,) = check_presence(machine(**facts), device)
    assert finding.level == level
    assert words in str(finding)


@pytest.mark.parametrize("kind", FaultKind)
def test_every_fault_has_a_fix(kind):
    (finding,) = check_presence(machine(faults=(Fault(kind=kind),)), "cuda")
    assert finding.level == "error"
    assert finding.fix
