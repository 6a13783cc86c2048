"""The guide's steps and the job specs, against a real API server. The tests play the kubelet's part."""

import json
import shlex

import pytest
import yaml

from tests.builder.launch.test_specs import AWKWARD, LOOK_LIKE_OTHER_TYPES
from tests.faults.runs import wait_until
from tests.platforms.guides import block
from tests.platforms.kubernetes import control_plane
from tests.support.small import NAME

pytestmark = pytest.mark.release

CHECK = "kubectl create --dry-run=server --validate=strict --warnings-as-errors --output=json --filename=-"


@pytest.fixture(scope="module")
def shell(root, tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as shell:
        yield shell


def pods(shell):
    return [pod for pod in shell("kubectl get pods --output=json").json()["items"] if is_pending(pod)]


def is_pending(pod):
    return pod["status"]["phase"] == "Pending" and "deletionTimestamp" not in pod["metadata"]


def next_pod(shell, *earlier):
    def others():
        return [name for pod in pods(shell) if (name := pod["metadata"]["name"]) not in earlier]

    (name,) = wait_until(others, "a pod", every=0.2)
    return name


def set_phase(shell, pod, phase):
    patch = shlex.quote(json.dumps({"status": {"phase": phase}}))
    shell(f"kubectl patch pod {pod} --subresource=status --type=merge --patch={patch}").ok()


def evict(shell, pod):
    """As `kubectl drain` does, to a pod that runs on a node."""
    url, metadata = f"/api/v1/namespaces/default/pods/{pod}", {"metadata": {"name": pod}}
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node1"}, **metadata}
    shell(f"kubectl create --raw {url}/binding --filename=-", stdin=json.dumps(binding)).ok()
    set_phase(shell, pod, "Running")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", **metadata}
    shell(f"kubectl create --raw {url}/eviction --filename=-", stdin=json.dumps(eviction)).ok()


def test_the_guides_job_outlives_an_eviction_ends_at_an_error_and_can_be_replaced(shell, tmp_path):
    (tmp_path / "s3.env").write_text("AWS_ACCESS_KEY_ID=key\nAWS_SECRET_ACCESS_KEY=secret\n")
    shell(block("clusters", "kind: PersistentVolumeClaim"), cwd=tmp_path).ok()
    shell(block("clusters", "spec --for kubernetes", {"kubectl logs --follow job/torchkiln": ""}), cwd=tmp_path).ok()
    first = next_pod(shell)
    (spec,) = [pod["spec"] for pod in pods(shell)]
    (claim,) = [volume["persistentVolumeClaim"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume]
    secret = spec["containers"][0]["envFrom"][0]["secretRef"]
    shell(f"kubectl get pvc/{claim['claimName']} secret/{secret['name']}").ok()

    evict(shell, first)
    set_phase(shell, first, "Failed")
    second = next_pod(shell, first)
    set_phase(shell, second, "Failed")
    shell("kubectl wait --for=condition=Failed --timeout=200s job/torchkiln").ok()
    assert pods(shell) == []
    shell("kubectl replace --force -f job.yaml", cwd=tmp_path).ok()
    set_phase(shell, next_pod(shell, first, second), "Succeeded")
    shell("kubectl wait --for=condition=Complete --timeout=200s job/torchkiln").ok()


@pytest.mark.parametrize(
    ("name", "setting", "gpus"),
    [
        ("pets", "", 0),
        ("my_team.pets", 'mounts = [{ source = "/data/my $set", target = "/data", read_only = true }]', 8),
        ("pets", 'mounts = [{ source = "/runs", target = "/workspace" }, { source = "/s", target = "/dev/shm" }]', 1),
        ("a" * 62 + "_" + "b" * 20, "", 1),
    ],
    ids=["no GPU", "a mount", "mounts in place of the volumes", "a long name"],
)
def test_the_server_accepts_the_job_and_its_pod(shell, small, name, setting, gpus):
    small.edit("shm_size", f"{setting}\nshm_size")
    small.edit(f'name = "{NAME}"', f'name = "{name}"')
    command = [*AWKWARD, *LOOK_LIKE_OTHER_TYPES]
    spec = small("spec", "--for", "kubernetes", "--gpus", gpus, "--", *command).ok().out
    pod = accepted_pod(shell, shell(CHECK, stdin=spec).json()["spec"]["template"])
    assert pod["containers"][0]["args"] == [word.replace("$", "$$") for word in command]


def test_the_server_accepts_the_pod_of_the_guides_pytorchjob(shell):
    """Kubeflow's operator is not packaged, so nothing checks the fields around it."""
    job = yaml.safe_load(block("clusters", "kind: PyTorchJob"))
    pod = accepted_pod(shell, job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"])
    assert pod["containers"][0]["name"] == "pytorch"


def test_the_server_would_refuse_a_misspelled_field(shell, small):
    spec = small("spec", "--for", "kubernetes").ok().out
    assert "unknown field" in shell(CHECK, stdin=spec.replace("backoffLimit", "backOffLimit")).err


def accepted_pod(shell, template):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "check"}, "spec": template["spec"]}
    return shell(CHECK, stdin=json.dumps(pod)).json()["spec"]
