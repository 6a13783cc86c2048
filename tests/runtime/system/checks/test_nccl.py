import pytest

from kiln.plan import Measurements, make_plan
from kiln.plan.data_loading import export_plan
from kiln.settings import Settings
from tests.runtime.system.checks.support import gpu, machine

RTX_4090, NO_HOST_BUFFERS = "NVIDIA GeForce RTX 4090", {"NCCL_CUMEM_HOST_ENABLE": "0"}


@pytest.mark.parametrize(
    ("name", "driver", "own", "added"),
    [
        (RTX_4090, "535.104.05", {}, NO_HOST_BUFFERS | {"NCCL_P2P_DISABLE": "1"}),
        (RTX_4090, "550.40.07", {}, NO_HOST_BUFFERS),
        (RTX_4090, "580.65.06", {}, {}),
        ("Tesla T4", "575.57.08", {}, NO_HOST_BUFFERS),
        ("Quadro RTX 4000", "535.104.05", {}, NO_HOST_BUFFERS),
        (RTX_4090, "535.104.05", {"NCCL_CUMEM_HOST_ENABLE": "1", "NCCL_P2P_DISABLE": "0"}, {}),
        (RTX_4090, "535.104.05", {"NCCL_P2P_LEVEL": "SYS"}, NO_HOST_BUFFERS),
        (RTX_4090, "unknown", {}, {}),
    ],
)
def test_known_driver_faults_are_avoided_unless_the_user_has_chosen(name, driver, own, added):
    found, environ = machine(gpus=(gpu(name), gpu(name)), driver=driver), dict(own)
    export_plan(make_plan(found, Settings(), Measurements()), found, environ)
    assert {name: value for name, value in environ.items() if "NCCL" in name} == own | added
