"""The small matrix, to a real registry."""

import json
import os

import pytest

from tests.support.commands import call, docker, inspect
from tests.support.registry import registry
from tests.support.small import NAME, NEW, TAG
from tests.support.web import flaky_link
from torchkiln.clients import daemon
from torchkiln.fetch import tool_path
from torchkiln.image.oci import BlobCache
from torchkiln.matrix.project import Project

pytestmark = pytest.mark.ci


def uploads(folder):
    return (folder / "log").read_text().count('"PATCH /v2/')


def test_push_needs_the_login_and_then_uses_it(built, tmp_path):
    env = {"DOCKER_CONFIG": str(tmp_path / "docker")}
    with registry(tmp_path / "registry", login=("ci", "s3cret")) as address:
        built("push", "--registry", f"{address}/team", env=env).refused(1, f"docker login {address}")
        docker("login", address, "--username=ci", "--password-stdin", stdin="s3cret", env=env).ok()
        result = built("push", "--registry", f"https://{address}/team/", "--json", env=env)
        (pushed,) = result.json()
        assert "s3cret" not in result.err + result.out
        assert (pushed["cell"], pushed["reference"]) == (NEW, f"{address}/team/{TAG}")
        by_digest = f"{address}/team/{NAME}@{pushed['digest']}"
        for reference in (by_digest, pushed["pinned"], pushed["sbom"]):
            docker("pull", reference, env=env).ok()
    assert inspect(by_digest)["Id"] == inspect(pushed["pinned"])["Id"] == inspect(TAG)["Id"]
    sbom = built.root / f"sbom/{NAME}-{NEW}-runtime.cdx.json"
    assert daemon.read_files(pushed["sbom"], "/sbom.cdx.json")["/sbom.cdx.json"] == sbom.read_bytes()
    docker("rmi", by_digest, pushed["pinned"], pushed["sbom"])
    assert json.loads((built.root / "images/digests.json").read_text())["images"] == [pushed]
    assert f'image: "{by_digest}"' in built("spec", "--for", "kubernetes").ok().out
    (built.root / "images/digests.json").unlink()


@pytest.mark.release
def test_a_credential_helper_gives_the_login(built, tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "test"}')
    env = {"DOCKER_CONFIG": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with registry(tmp_path / "registry", login=("ci", "s3cret")) as address:
        built("push", "--registry", address, env=env).refused(1, "docker-credential-test", "config.json")
        helper = tmp_path / "docker-credential-test"
        helper.write_text("""#!/bin/sh\necho '{"Username": "ci", "Secret": "s3cret"}'""")
        helper.chmod(0o755)
        built("push", "--registry", address, env=env).ok()


@pytest.mark.release
def test_a_broken_upload_is_sent_again_alone_and_a_second_push_sends_nothing(built, tmp_path):
    with registry(tmp_path) as address, flaky_link(address, lambda sent: sent.startswith(b"PATCH"), times=2) as link:
        built("push", "--registry", link.address).ok()
        # Its layers and configuration, and the SBOM's.
        assert (link.breaks, uploads(tmp_path)) == (2, len(inspect(TAG)["RootFS"]["Layers"]) + 3)
        first = uploads(tmp_path)
        built("push", "--registry", link.address).ok()
        assert uploads(tmp_path) == first


@pytest.mark.release
def test_a_push_resumes_after_the_link_is_down_for_a_while(built, tmp_path):
    with registry(tmp_path) as address, flaky_link(address, lambda sent: b"/manifests/" in sent, times=5) as link:
        result = built("push", "--registry", link.address, "--json")
    assert "trying again" in result.err
    tag = tmp_path / f"data/docker/registry/v2/repositories/{NAME}/_manifests/tags/{NEW}-runtime/current/link"
    assert tag.read_text() == result.json()[0]["digest"]


@pytest.mark.release
def test_a_lost_or_damaged_blob_is_made_again_from_the_engine(built, tmp_path):
    project = built.copy(tmp_path, "blobs")
    (report,) = project("build", "--record", "--json").json()
    lost, damaged = map(BlobCache(built.store).find, inspect(report["tag"])["RootFS"]["Layers"][-2:])
    lost.path.unlink()
    damaged.path.write_bytes(damaged.path.read_bytes()[::-1])
    with registry(tmp_path / "registry") as address:
        result = project("push", "--registry", address, "--json")
    assert (result.json()[0]["digest"], "was damaged" in result.err) == (report["digest"], True)


def test_verify_compares_a_local_and_a_pushed_image_with_the_record(built, tmp_path):
    project = built.copy(tmp_path, "recorded")

    def outcome(*options):
        (check,) = json.loads(project("verify", "--json", *options).out)["checks"]
        return check["result"], check["detail"]

    with registry(tmp_path / "registry") as address:
        (pushed,) = project("push", "--registry", address, "--json").json()
        (project.root / "images/digests.json").unlink()
        project("verify", "--image", pushed["reference"]).refused(2, "nothing to compare", "build --record")
        project("verify", "--check=digest").refused(2, "digest did not run", "build --record")
        assert project("build", "--record", "--json").json()[0]["digest"] == pushed["digest"]
        assert outcome("--check=digest") == outcome("--image", pushed["reference"])
        assert outcome("--check=digest") == ("ok", f"{pushed['digest']}, as recorded")
        project.write("runtime/kiln/new.py", "")
        project("push", "--registry", address).ok()
        project("verify", "--image", pushed["reference"]).refused(1, f"is not the recorded {pushed['digest']}")
        assert outcome("--image", f"{address}/{NAME}-recorded@{pushed['digest']}")[0] == "ok"
        project("verify", "--image", f"{address}/none:1").refused(1, "cannot read")
    assert outcome("--check=digest")[0] == "skipped"
    project.edit(inspect(TAG)["RootFS"]["Layers"][3], f"sha256:{'0' * 64}", "images/expected.json")
    project("verify", "--check=digest").refused(1, "the layer torch differs from the recorded one")


@pytest.mark.release
def test_recorded_layers_outlast_a_runtime_edit_and_a_release_s_digests_cover_the_rest(built, tmp_path):
    project, published = built.copy(tmp_path, "released"), tmp_path / "digests.json"
    project("build", "--record-layers").ok()
    project.write("runtime/kiln/new.py", "")
    with registry(tmp_path / "registry") as address:
        (pushed,) = project("push", "--registry", address, "--compression=zstd", "--json").json()
        remote = ("verify", "--image", pushed["reference"])
        project(*remote).ok()
        (project.root / "images/digests.json").rename(published)
        assert "layers below the runtime" in project("verify", "--check=digest").ok().out
        project(*remote).refused(2, "nothing to compare", "--digests")
        assert pushed["image_id"] in project("verify", "--check=digest", "--digests", published, "--json").ok().out
        project("push", "--registry", address).ok()
        project(*remote, "--digests", published).ok()

        project.edit("[image]", '[image]\ncode = ["lab"]')
        project.write("lab/net.py", "")
        call("git", "init", cwd=project.root).ok()
        call("git", "add", "lab", cwd=project.root).ok()
        project("push", "--registry", address).ok()
        project(*remote, "--digests", published).refused(1, f"is not the recorded {pushed['digest']}")
    project("verify", "--check=files", "--digests", published).refused(2, "digest did not run")
    (project.root / "images/digests.json").unlink()
    project("verify", "--check=digest").refused(2, "no digest is recorded for your requirements and code")
    project("build", "--record").ok()
    assert "as recorded" in project("verify", "--check=digest", "--json").json()["checks"][0]["detail"]


def test_a_signature_and_the_attested_sbom_verify_with_their_key_alone(built, tmp_path):
    matrix = Project.load(built.root)
    cosign = tool_path("cosign", matrix, matrix.mirrors(["local"]), built.store)
    # Whatever cosign might ask of Sigstore goes to the test's own mirror.
    env = {"COSIGN_PASSWORD": "s3cret", "HOME": str(tmp_path), "HTTPS_PROXY": built.site.url}
    for name in ("ours", "theirs"):
        call(cosign, "generate-key-pair", f"--output-key-prefix={tmp_path / name}", env=env).ok()
    with registry(tmp_path / "registry") as address:
        push = ("push", "--registry", address, "--sign", "--key", tmp_path / "ours.key")
        verify = ("verify", "--image", f"{address}/{TAG}", "--json", "--key")
        built("push", "--registry", address).ok()
        built(*verify, tmp_path / "ours.pub", env=env).refused(1, "signature:")
        built(*push, env=env | {"COSIGN_PASSWORD": "wrong"}).refused(1, "could not sign")
        built(*push, env=env).ok()
        assert built(*verify, tmp_path / "ours.pub", env=env).json()["checks"][-1]["result"] == "ok"
        built(*verify, tmp_path / "theirs.pub", env=env).refused(1, "signature:")


@pytest.mark.release
def test_a_registry_that_takes_no_uploads(built, tmp_path):
    with registry(tmp_path, read_only=True) as address:
        built("push", "--registry", f"{address}/team").refused(1, "refused")


@pytest.mark.parametrize("text", ["team", "localhost/Team", "me:a/s3cret@localhost/team"])
def test_an_invalid_registry_is_refused(small, text):
    assert "s3cret" not in small("push", "--registry", text).refused(2, "HOST/NAMESPACE").err


def test_podmans_login_is_used_beside_dockers_empty_settings(built, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    env = {"DOCKER_CONFIG": str(tmp_path), "REGISTRY_AUTH_FILE": str(tmp_path / "auth.json")}
    with registry(tmp_path / "registry", login=("ci", "s3cret")) as address:
        (tmp_path / "auth.json").write_text(json.dumps({"auths": {f"{address}/team": {"auth": "Y2k6czNjcmV0"}}}))
        (pushed,) = built("push", "--registry", f"{address}/team", "--json", env=env).json()
        same = built("diff", pushed["pinned"], TAG, "--json", env=env).json()
    assert same == {"packages": [], "layers": [], "bytes_to_pull": 0, "is_estimate": False}
    (built.root / "images/digests.json").unlink()


@pytest.mark.parametrize(
    ("status", "code", "message", "path", "said"),
    [
        (403, "DENIED", "adding 1 GiB of storage will exceed the configured upper limit", "/manifests/", "quota"),
        (412, "PRECONDITION", "Failed due to 'a:b' configured as immutable.", "/manifests/", "names another image"),
        (400, "TAG_INVALID", "it cannot be overwritten because the repository is immutable", "-runtime ", None),
    ],
    ids=["Harbor's quota", "Harbor's immutable tag", "ECR's immutable tag"],
)
def test_a_refusal_gets_its_own_advice_and_no_retry(built, tmp_path, status, code, message, path, said):
    """The registries' answers are stood in for."""
    body = json.dumps({"errors": [{"code": code, "message": message}]})
    answer = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()

    def is_refused(sent):
        return sent.startswith(b"PUT") and path.encode() in sent.partition(b"\r")[0]

    with registry(tmp_path) as address, flaky_link(address, is_refused, times=99, answer=answer) as link:
        result = built("push", "--registry", link.address, "--json")
    assert "trying again" not in result.err
    if said:
        result.refused(1, said)
    else:
        (pushed,) = result.json()
        assert (pushed["reference"], "is immutable" in result.err) == (pushed["pinned"], True)
        (built.root / "images/digests.json").unlink()
