import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.system.machine import gpu_signs, visible_gpus
from tests.runtime.system.checks.support import gpu

GPUS = [gpu(uuid=uuid) for uuid in ("GPU-aa1", "GPU-aa2", "GPU-b")]
SLICES = [gpu(uuid=uuid, mig_parent="GPU-c") for uuid in ("MIG-x", "MIG-y")]


@pytest.mark.parametrize(
    ("selection", "positions"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("1,1", []),
        ("1gpu2,2ampere", [1, 2]),
        ("GPU-b,GPU-aa1", [2, 0]),
        ("GPU-aa", []),
        ("all", []),
    ],
)
def test_selection(selection, positions):
    assert visible_gpus(GPUS, selection) == [GPUS[position] for position in positions]


@pytest.mark.parametrize(
    ("selection", "uuid"),
    [(None, "MIG-x"), ("MIG-y", "MIG-y"), ("MIG-y,MIG-x", "MIG-y"), ("MIG-GPU-c/1/0", "MIG-x"), ("GPU-b", "GPU-b")],
)
def test_a_process_gets_one_mig_slice(selection, uuid):
    assert [each.uuid for each in visible_gpus(GPUS + SLICES, selection)] == [uuid]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["0", "1", "2", "3", "-1", "GPU-b", "GPU-", "MIG-", "²"]) | st.text(max_size=3)))
def test_any_selection_gives_distinct_gpus_that_their_uuids_select_again(entries):
    chosen = visible_gpus(GPUS, ",".join(entries))
    assert len(set(chosen)) == len(chosen)
    assert visible_gpus(GPUS, ",".join(each.uuid for each in chosen)) == chosen


@pytest.mark.parametrize(
    ("variables", "files", "signs"),
    [
        ({}, ["/dev/nvidia3", "/dev/nvidia4"], ("/dev/nvidia3 exists",)),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, [], ("NVIDIA_VISIBLE_DEVICES is all",)),
        ({"CUDA_VISIBLE_DEVICES": "0"}, [], ("CUDA_VISIBLE_DEVICES is 0",)),
        ({"SLURM_GPUS_ON_NODE": "2"}, [], ("SLURM_GPUS_ON_NODE is 2",)),
        ({"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": "NoDevFiles", "SLURM_GPUS_ON_NODE": "0"}, [], ()),
    ],
)
def test_signs_that_a_gpu_was_meant(variables, files, signs):
    assert gpu_signs(variables, files) == signs
