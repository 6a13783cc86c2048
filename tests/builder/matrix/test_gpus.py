import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from tests.runtime.nvml_stub import Card, stub_environment
from tests.support.commands import CHECKOUT, torchkiln
from torchkiln.errors import InputError, MachineError
from torchkiln.matrix.gpus import GpuModel, pick_cell
from torchkiln.matrix.project import Project

MATRIX = Project.load(CHECKOUT).matrix
NAMES = {
    "3.7": ["Tesla K80"],
    "6.1": ["1080ti", "Tesla P40", "TITAN Xp"],
    "7.0": ["V100", "Tesla V100-SXM2-32GB", "v100s"],
    "7.5": ["T4", "tesla t4", "2080 Ti", "rtx2080ti", "Quadro RTX 6000"],
    "8.0": ["A100", "A100-SXM4-40GB", "NVIDIA A800 80GB PCIe", "a30", "8xA100"],
    "8.6": [
        "vGPU-48GB-350W",
        "v-48g-350w",
        "3090",
        "RTX 3090 Ti",
        "NVIDIA GeForce RTX 3080",
        "A10",
        "A10G",
        "A40",
        "RTX A4000",
        "a6000",
        "8.6",
        "sm_86",
    ],
    "8.9": [
        "vGPU-32GB",
        "vGPU-48GB",
        "v-48g",
        "v-32g-p",
        "rtx4090",
        "4090D",
        "RTX_4090",
        "L20",
        "L40S",
        "L4",
        "RTX 6000 Ada Generation",
        "ＲＴＸ４０９０",
    ],
    "9.0": ["H100", "NVIDIA H100 80GB HBM3", "h800", "H20", "H20-3e", "GH200"],
    "10.0": ["B200"],
    "12.0": ["5090", "RTX 5090 D", "RTX PRO 6000 Blackwell", "pro6000"],
}


@pytest.mark.parametrize(("capability", "name"), [(key, name) for key, names in NAMES.items() for name in names])
def test_names_as_people_type_them(capability, name):
    assert GpuModel.named(name).capability == capability


@pytest.mark.parametrize("name", ["RTX 6000", "MI300X", "A1000000", "", "Ascend 910B"])
def test_a_name_that_is_unknown_or_ambiguous(name):
    with pytest.raises(InputError, match="compute capability"):
        GpuModel.named(name)


@pytest.mark.parametrize(
    ("gpu", "driver", "cell"),
    [
        ("5090", "580.65.06", "2.16.0-cuda13.2"),
        ("5090", "570.86", "2.10.0-cuda12.8"),
        ("4090", "535.104.05", "2.10.0-cuda12.8"),
        ("4090", "525", "2.10.0-cuda12.8"),
        ("4090", None, "2.16.0-cuda13.2"),
        ("V100", "580", "2.10.0-cuda12.8"),
        ("P40", "550.54", "2.7.1-cuda12.6"),
        ("3090", "470.82", "2.7.1-cuda11.8"),
        ("V100", "440.33", "1.12.1-cuda10.2"),
    ],
)
def test_the_newest_cell_that_fits(gpu, driver, cell):
    assert pick_cell(MATRIX, [GpuModel.named(gpu)], driver, "x86_64")[0].name == cell


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(list(NAMES)), min_size=1, max_size=3), st.integers(400, 620), st.integers(1, 100))
def test_a_newer_driver_never_gives_an_older_cell(capabilities, driver, more):
    gpus = [GpuModel("GPU", capability) for capability in capabilities]
    try:
        before = pick_cell(MATRIX, gpus, f"{driver}.1", "x86_64")[0]
    except MachineError:
        return
    after = pick_cell(MATRIX, gpus, f"{driver + more}.1", "x86_64")[0]
    assert Version(after.torch) >= Version(before.torch)
    assert all(gpu.supports(after.architectures) for gpu in gpus)


def test_a_driver_that_no_cell_supports():
    torchkiln("pick", "--gpu", "4090", "--driver", "440.33").refused(3, "too old", "520")
    torchkiln("pick", "--gpu", "5090", "--driver", "550.54").refused(3, "too old for", "570")
    torchkiln("pick", "--gpu", "V100", "--driver", "390.1").refused(3, "too old for every cell", "440.33")
    torchkiln("pick", "--gpu", "4090", "--driver", "12.2").refused(2, "Driver Version")


def test_this_machine_is_read_through_nvml():
    picked = torchkiln("pick", "--json", env=stub_environment([Card()], driver="535.104.05")).json()
    assert (picked["cell"], "535.104.05" in picked["reason"]) == ("2.10.0-cuda12.8", True)
