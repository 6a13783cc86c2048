import pytest

from kiln.system import machine

V1 = "4:memory:{0}\n3:cpuset:{0}\n2:cpu,cpuacct:{0}\n1:name=systemd:{0}\n"
V1_LIMITS = {
    "cpu/cpu.cfs_quota_us": "250000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "4096",
}
SLURM = {"job/cpu.max": "400000 100000", "job/memory.max": "512", "job/step/cpu.max": "max 100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        pytest.param("0::/\n", {"cpu.max": "150000 100000", "memory.max": "1024"}, [1.5], [1024], id="v2"),
        pytest.param("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, [], [], id="v2 without limits"),
        pytest.param("0::/job/step\n", SLURM, [4], [512], id="v2, the parent's limit"),
        pytest.param("0::/other\n", SLURM, [], [], id="v2, another job's limit"),
        pytest.param(V1.format("/"), V1_LIMITS, [2.5], [4096], id="v1"),
        pytest.param(V1.format("/docker/a:b"), V1_LIMITS, [2.5], [4096], id="v1, named as on the host"),
        pytest.param(V1.format("/"), {**V1_LIMITS, "cpu/cpu.cfs_quota_us": "-1"}, [], [4096], id="v1 without quota"),
        pytest.param("", {}, [], [], id="no control groups"),
    ],
)
def test_limits(tmp_path, membership, files, cpus, memory):
    tree = {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cpu_limits(tmp_path), machine.memory_limits(tmp_path)) == (cpus, memory)
