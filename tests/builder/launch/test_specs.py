import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.commands import CHECKOUT, call, torchkiln
from tests.support.small import NAME, NEW
from torchkiln.errors import InputError
from torchkiln.launch import Job, job_spec
from torchkiln.matrix.model import RunSettings

TOOLS = Path(sys.prefix, "conda/bin")
AWKWARD = ["echo", "$HOME $(id) 'a' \"b\"; c", "数据"]
MOUNTS = 'mounts = [{ source = "/data/my $set", target = "/data", read_only = true }]\nshm_size'


@pytest.fixture
def mounting(small):
    small.edit("shm_size", MOUNTS)
    return small


def arguments_given_to(program, script, tmp_path, info=""):
    """Runs the script, with a `program` that only prints its arguments."""
    (tmp_path / program).write_text(f'#!/bin/sh\n[ "$1" = info ] && echo "{info}" || printf "%s\\n" "$@"\n')
    (tmp_path / program).chmod(0o755)
    return call("bash", "-c", script, cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}).ok().out.splitlines()


@pytest.mark.ci
def test_docker(mounting, tmp_path):
    given = arguments_given_to("docker", mounting("spec", "--for", "docker", "--", *AWKWARD).ok().out, tmp_path)
    assert given[-4:] == [f"{NAME}:{NEW}-runtime", *AWKWARD]
    settings = {"--gpus=all", "--shm-size=262144k", "--ulimit=nofile=4321", "--stop-timeout=60"}
    assert settings | {f"{tmp_path}:/workspace", "/data/my $set:/data:ro"} <= set(given)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("program", "answer", "user"),
    [
        ("docker", "[name=seccomp name=rootless]", "0:0"),
        ("docker", "[name=seccomp]", "1234:1234"),
        ("podman", "true", "0:0"),
        ("podman", "false", "1234:1234"),
    ],
)
def test_the_user_is_whoever_owns_the_files_outside(small, tmp_path, program, answer, user):
    (tmp_path / "id").write_text("#!/bin/sh\necho 1234\n")
    (tmp_path / "id").chmod(0o755)
    given = arguments_given_to(program, small("spec", "--for", program).ok().out, tmp_path, info=answer)
    assert given[given.index("--user") + 1] == user


@pytest.mark.ci
def test_podman_takes_gpus_as_cdi_devices(small, tmp_path):
    given = arguments_given_to("podman", small("spec", "--for", "podman", "--gpus", "2").ok().out, tmp_path)
    assert [word for word in given if word.startswith(("--gpus", "--device"))] == [
        "--device=nvidia.com/gpu=0",
        "--device=nvidia.com/gpu=1",
    ]


@pytest.mark.ci
def test_slurm(mounting, tmp_path):
    script = mounting("spec", "--for", "slurm", "--gpus", "2", "--", *AWKWARD).ok().out
    assert {"#SBATCH --gres=gpu:2", "#SBATCH --signal=B:USR1@60"} <= set(script.splitlines())
    given = arguments_given_to("srun", script, tmp_path)
    assert (given[:3], given[-3:]) == (["apptainer", "exec", "--nv"], AWKWARD)
    assert "/data/my $set:/data:ro" in given
    ask = "import site; print(site.ENABLE_USER_SITE); exit(75)"
    (tmp_path / "srun").write_text(f"#!/bin/sh\nexec {sys.base_prefix}/bin/python3 -c '{ask}'\n")
    job = call("bash", "-c", script, env={"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONNOUSERSITE": ""})
    assert (job.status, job.out) == (75, "False\n")
    call(TOOLS / "shellcheck", "--severity=warning", "-", stdin=script).ok()


@pytest.mark.ci
def test_kubernetes(mounting):
    result = mounting("spec", "--for", "kubernetes", "--", "echo", "$(HOME)").ok()
    assert "only a local name" in result.err
    pod = yaml.safe_load(result.out)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["args"], container["resources"]) == (["echo", "$$(HOME)"], {"limits": {"nvidia.com/gpu": 1}})
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: (volumes[mount["name"]], mount["readOnly"]) for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"] == ({"emptyDir": {"medium": "Memory", "sizeLimit": "262144Ki"}}, False)
    assert mounted["/data"] == ({"hostPath": {"path": "/data/my $set"}}, True)
    assert pod["terminationGracePeriodSeconds"] == 60


@pytest.mark.ci
def test_a_buckets_keys_are_passed_by_name(small, tmp_path):
    command, keys = ("--", "train", "--sync=s3://runs/pets"), {"AWS_SECRET_ACCESS_KEY": "hush"}
    script, compose = (small("spec", "--for", site, *command, env=keys).ok().out for site in ("docker", "compose"))
    assert "AWS_SECRET_ACCESS_KEY" in arguments_given_to("docker", script, tmp_path)
    assert "AWS_SECRET_ACCESS_KEY" in yaml.safe_load(compose)["services"][NAME]["environment"]
    assert "hush" not in script + compose


@pytest.mark.ci
def test_compose_asks_for_the_gpus_in_a_form_that_compose_takes(mounting, tmp_path):
    (tmp_path / "compose.yaml").write_text(mounting("spec", "--for", "compose").ok().out)
    service = yaml.safe_load(call("docker-compose", "config", cwd=tmp_path).ok().out)["services"][NAME]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


LOOK_LIKE_OTHER_TYPES = [
    "--lr",
    "1e-4",
    "0o7",
    "1_000",
    "y",
    "N",
    "off",
    "~",
    "12:30",
    ".5",
    "0x1F",
    "2026-01-01",
    "a: b",
    "",
]


@pytest.mark.ci
def test_kubectl_reads_each_argument_as_text(small, tmp_path):
    (tmp_path / "job.yaml").write_text(small("spec", "--for", "kubernetes", "--", *LOOK_LIKE_OTHER_TYPES).ok().out)
    # This command decodes into Kubernetes' own types, with no cluster.
    command = TOOLS / "kubectl", "set", "env", "--local", "--filename=job.yaml", "--output=json", "A=b"
    job = call(*command, cwd=tmp_path, env={"KUBECONFIG": os.devnull, "HOME": str(tmp_path)}).json()
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == LOOK_LIKE_OTHER_TYPES


@pytest.mark.ci
def test_compose_2_reads_each_argument_as_text(mounting, tmp_path):
    (tmp_path / "compose.yaml").write_text(mounting("spec", "--for", "compose", "--", *LOOK_LIKE_OTHER_TYPES).ok().out)
    config = call(TOOLS / "docker-compose", "--project-name=test", "config", "--format=json", cwd=tmp_path).json()
    assert config["services"][NAME]["command"] == LOOK_LIKE_OTHER_TYPES


def test_scnet_needs_the_dev_flavor():
    assert yaml.safe_load(torchkiln("spec", "--for", "scnet").ok().out)["image"] == "torchkiln:2.14.1-cuda13.0-dev"
    torchkiln("spec", "--for", "scnet", "--flavor", "runtime").refused(2, "--flavor dev")


@pytest.mark.parametrize("target", ["/root", "/root/", "/usr/local", "/root/private_data/x", "/data/../etc", "//bin"])
def test_scnet_refuses_the_mounts_that_it_forbids(target):
    def job(target):
        return Job("pets", "image", ("train",), RunSettings(mounts=[{"source": "/sets", "target": target}]))

    with pytest.raises(InputError, match="SCNet cannot mount"):
        job_spec(job(target), "scnet")
    assert "/root/sets" in job_spec(job("/root/sets"), "scnet")


@pytest.mark.ci
def test_the_workflow_passes_actionlint():
    result = call(TOOLS / "actionlint", f"-shellcheck={TOOLS / 'shellcheck'}", *CHECKOUT.glob(".github/workflows/*"))
    assert (result.status, result.out) == (0, "")
