"""What `train` and the entry point call. The NVML stub provides the GPUs; `tried` replaces the pass on them."""

import pytest

from kiln.errors import InputError, MachineError
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.system.checks import gpu as cached_results
from kiln.system.checks import gpu as gpu_compute
from kiln.system.checks import require_usable_machine, warn_about_machine
from kiln.system.machine import probe
from tests.runtime.nvml_stub import GB, Card, uuid_of
from tests.runtime.system.checks.support import needs_no_gpu, use_stub, write_manifest

pytestmark = pytest.mark.usefixtures("environ")


@pytest.fixture
def tried(monkeypatch):
    devices_tried = []

    def run_pass(devices):
        devices_tried.extend(devices)
        return None, [gpu_compute.PassResult(1e-6)] * len(devices)

    monkeypatch.setattr(gpu_compute, "run_pass", run_pass)
    return devices_tried


def require(device="auto", out=None):
    return require_usable_machine(device=device, out=out)


@needs_no_gpu
def test_no_gpu_is_one_line_printed_once(capsys):
    warn_about_machine()
    assert require().gpus == ()
    assert capsys.readouterr() == ("", "info: no GPU found; using the CPU.\n")


@needs_no_gpu
def test_a_gpu_that_was_asked_for_must_be_there(environ):
    with pytest.raises(MachineError, match="--device is cuda"):
        require("cuda")
    environ["NVIDIA_VISIBLE_DEVICES"] = "all"
    with pytest.raises(MachineError, match=r"--gpus all.*--device cpu"):
        require()


def test_an_incompatible_gpu_only_warns_a_shell_but_still_stops_train(environ, tmp_path, tried, capsys):
    use_stub(Card(), driver="535.104.05")
    environ["KILN_MANIFEST"] = write_manifest(tmp_path)
    warn_about_machine()
    assert "warning: this image cannot use the NVIDIA GeForce RTX 3090" in capsys.readouterr().err
    with pytest.raises(MachineError, match=r"use torchkiln:2\.10\.0-cuda12\.8-runtime"):
        require()
    assert (tried, capsys.readouterr().err) == ([], "")


def test_the_cpu_is_a_way_past_a_broken_driver(environ, capsys):
    use_stub(Card(), init_error=18)
    environ["KILN_SKIP_CHECK"] = "0"
    with pytest.raises(MachineError, match="mismatch"):
        require()
    assert require("cpu").gpus == ()
    assert capsys.readouterr().err == ""


def test_train_repeats_neither_the_entry_points_pass_nor_its_findings(tried, capsys):
    use_stub(Card(), Card(used_bytes=9 * GB, pid=77))
    warn_about_machine()
    assert "process 77" in capsys.readouterr().err
    use_stub(Card(), Card(used_bytes=10 * GB, pid=77))
    assert require().gpus[1].free_bytes == 14 * GB
    assert (tried, capsys.readouterr().err) == (["cuda:0", "cuda:1"], "")


def test_a_pass_vouches_only_for_its_gpu_and_driver(environ, tried):
    use_stub(Card(), Card())
    require("cuda:1")
    environ["CUDA_VISIBLE_DEVICES"] = "1,0"
    require()
    assert tried == ["cuda:1", "cuda:1"]
    use_stub(Card(), Card(), driver="590.1")
    require()
    assert tried[2:] == ["cuda:0", "cuda:1"]


def test_ranks_of_a_checked_parent_try_and_print_nothing(environ, tried, capsys):
    use_stub(Card(), Card())
    require()
    capsys.readouterr()
    use_stub(Card(pid=1), Card(pid=2))
    environ["LOCAL_RANK"] = "0"
    require()
    assert (tried, capsys.readouterr().err) == (["cuda:0", "cuda:1"], "")


@pytest.mark.parametrize(("rank", "speaks"), [(0, True), (1, False)])
def test_ranks_of_an_unchecked_parent_each_try_their_own_gpu(environ, tried, capsys, rank, speaks):
    use_stub(Card(), Card())
    environ["LOCAL_RANK"] = str(rank)
    require()
    assert (tried, bool(capsys.readouterr().err)) == ([f"cuda:{rank}"], speaks)


def test_only_the_chosen_gpu_must_fit(environ, tmp_path, tried):
    use_stub(Card("Tesla V100", (7, 0)), Card())
    environ["KILN_MANIFEST"] = write_manifest(tmp_path)
    require("cuda:1")
    with pytest.raises(MachineError, match="V100"):
        require()


def test_the_pass_decides_under_a_compat_driver(environ, tmp_path, tried):
    use_stub(Card("NVIDIA A100", (8, 0)), driver="535.104.05")
    (tmp_path / "compat").mkdir()
    (tmp_path / "compat/libcuda.so.1").touch()
    environ["LD_LIBRARY_PATH"] += f":{tmp_path}/compat"
    environ["KILN_MANIFEST"] = write_manifest(tmp_path)
    require()
    assert tried == ["cuda:0"]


def test_the_pass_decides_when_another_torch_was_installed(environ, tmp_path, tried):
    use_stub(Card(), driver="535.104.05")
    environ["KILN_MANIFEST"] = write_manifest(tmp_path, torch="9.9.9")
    require()
    assert tried == ["cuda:0"]


def test_a_damaged_manifest_warns_and_the_pass_decides(environ, tmp_path, tried, capsys):
    use_stub(Card())
    environ["KILN_MANIFEST"] = write_manifest(tmp_path, min_driver="new")
    require()
    assert "warning: the manifest" in capsys.readouterr().err
    assert tried == ["cuda:0"]


@needs_no_gpu
def test_the_real_pass_fails_on_a_gpu_that_only_nvml_sees():
    use_stub(Card())
    with pytest.raises(MachineError, match=r"pass failed on cuda:0.*libcuda"):
        require()
    assert not cached_results.has_passed(probe(), 0)


@needs_no_gpu
def test_outside_an_image_the_real_torch_says_what_it_fits():
    use_stub(Card("Tesla K40", (3, 5)))
    with pytest.raises(MachineError, match=r"torch \S+ cannot use the Tesla K40.*built for .*8\.6"):
        require()


def test_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        require("cpu", tmp_path / "file" / "run")
    with pytest.raises(InputError, match="unknown device 'gpu'"):
        require("gpu")


STAND_IN_TORCH = """
from types import SimpleNamespace as Space
gpu = Space(name="Stand-in", major=8, minor=6, total_memory=100)
cuda = Space(
    init=lambda: None, device_count=lambda: 2, get_device_properties=lambda _: gpu, mem_get_info=lambda _: (60, 100)
)
"""


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
def test_with_the_check_off_torch_describes_what_nvml_cannot(environ, tmp_path, monkeypatch, capsys, device):
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH)
    monkeypatch.syspath_prepend(tmp_path)
    use_stub(Card(), init_error=18)
    environ.update(KILN_SKIP_CHECK="1", CUDA_VISIBLE_DEVICES="3,2")
    found = [(gpu.uuid, gpu.capability, gpu.free_bytes) for gpu in require(device).gpus]
    assert found == [("3", (8, 6), 60), ("2", (8, 6), 60)]
    assert capsys.readouterr().err.startswith("warning: driver/library version mismatch")


@needs_no_gpu
def test_with_the_check_off_the_cpu_comes_with_a_warning_that_names_the_fault(environ, capsys):
    environ.update(KILN_SKIP_CHECK="1", NVIDIA_VISIBLE_DEVICES="all")
    assert require().gpus == ()
    said = capsys.readouterr().err
    assert said.startswith("warning: ") and "libnvidia-ml.so.1" in said and "Using the CPU" in said
    with pytest.raises(MachineError, match=r"libnvidia-ml.*torch cannot open cuda either"):
        require("cuda")


@pytest.mark.parametrize(("selection", "healthy", "lost"), [("0,1", "cuda:1", "cuda:0"), ("1,0", "cuda:0", "cuda:1")])
def test_a_lost_gpu_does_not_block_a_healthy_one(environ, tried, capsys, selection, healthy, lost):
    use_stub(Card(error=15), Card())
    environ["CUDA_VISIBLE_DEVICES"] = selection
    for device in (lost, "auto"):
        with pytest.raises(MachineError, match="GPU 0 has fallen off the bus"):
            require(device)
    plan = make_plan(require(healthy), Settings(device=healthy), Measurements())
    assert (environ["CUDA_VISIBLE_DEVICES"], tried, plan.device.value) == (uuid_of(1), ["cuda:0"], "cuda:0")
    assert "warning: GPU 0 has fallen off the bus" in capsys.readouterr().err
