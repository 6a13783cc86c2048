"""The small matrix on Docker's containerd store and on Podman, against the machine's own daemon."""

import os
import shutil
import sys

import pytest

from tests.support import engines
from tests.support.commands import CHECKOUT, call, docker
from tests.support.registry import registry, write_certificates
from tests.support.small import NAME, NEW, TAG, Small
from torchkiln.clients import daemon
from torchkiln.errors import BuilderError
from torchkiln.image.layer_stack import LayerFile, LayerStack, load_image
from torchkiln.image.oci import BLOBS_FOLDER
from torchkiln.image.step import tar_stream
from torchkiln.matrix.project import host_platform

pytestmark = [pytest.mark.release, pytest.mark.skipif(os.getuid() != 0, reason="starting another engine takes root")]


@pytest.fixture(scope="module", params=["containerd_store", "podman"])
def other(request, built, tmp_path_factory):
    """The engine, and the project as built there: from the same downloads, with none of the first build's blobs."""
    folder = tmp_path_factory.mktemp("other")
    built("build", "--record").ok()
    cache = shutil.copytree(built.cache, folder / "torchkiln", True, shutil.ignore_patterns(BLOBS_FOLDER))
    small = Small(shutil.copytree(built.root, folder / "project"), cache, built.site)
    with getattr(engines, request.param)() as engine:
        small("build", env=engine.env).ok()
        yield engine, small


def test_it_pushes_the_same_digest_and_pulls_either_compression(other, tmp_path):
    engine, small = other
    assert small("verify", "--check=digest", "--json", env=engine.env).json()["checks"][0]["result"] == "ok"
    with registry(tmp_path) as address:
        pushed = []
        for compression in ("gzip", "zstd"):
            pushed += small(
                "push", "--registry", address, "--compression", compression, "--json", env=engine.env
            ).json()
            small("verify", "--image", pushed[-1]["pinned"]).ok()
    assert pushed[0]["digest"] != pushed[1]["digest"]
    (small.root / "images/digests.json").unlink()
    with registry(tmp_path, inside=engine.inside) as address:
        for each in pushed:
            engine.pull(reference := f"{address}/{NAME}@{each['digest']}")
            assert docker("run", "--rm", "--network=none", reference, "tiny", env=engine.env).ok().out == "tiny\n"


def test_the_engine_pushes_where_a_client_certificate_is_asked_for(other, tmp_path):
    engine, small = other
    keys = write_certificates(tmp_path / "keys")
    env = small.env | engine.env | {"SSL_CERT_DIR": str(keys)}
    with registry(tmp_path, inside=engine.inside, certificates=keys) as address:
        command = [*engine.inside, sys.executable, CHECKOUT / "build.py", "push", "--registry", address, "--json"]
        shutil.copytree(keys, engine.certificates / address, ignore=shutil.ignore_patterns("client.*"))
        call(*command, cwd=small.root, env=env).refused(1, "client.cert")
        shutil.copytree(keys, engine.certificates / address, dirs_exist_ok=True)
        call(*command, "--compression=zstd", cwd=small.root, env=env).refused(1, "client certificate", "zstd")
        result = call(*command, cwd=small.root, env=env)
        (pushed,) = result.json()
        (small.root / "images/digests.json").unlink()
        assert result.err.count("digest will differ") == 1
        assert address not in docker("images", "--format={{.Repository}}:{{.Tag}}", env=engine.env).ok().out
        for reference in (pushed["sbom"], by_digest := f"{address}/{NAME}@{pushed['digest']}"):
            engine.pull(reference)
    assert docker("run", "--rm", "--network=none", by_digest, "tiny", env=engine.env).ok().out == "tiny\n"


def test_a_small_change_sends_one_layer_and_reads_none_back(other, tmp_path):
    engine, small = other
    changed = small.copy(tmp_path, "changed")
    changed.write("runtime/kiln/new.py", "")
    shown = changed("build", env=engine.env).ok().err
    assert [line for line in shown.splitlines() if line.endswith("...")] == ["build runtime ..."]
    assert changed("build", env=engine.env).ok().err == ""
    tag = f"{NAME}-changed:{NEW}-runtime"
    docker("run", "--rm", "--network=none", tag, "python", "-c", "import kiln.new, torch", env=engine.env).ok()
    assert any(
        tag == name for name in changed("prune", "--all", "--dry-run", "--json", env=engine.env).json()["images"]
    )


def test_run_and_a_written_job_leave_files_of_the_caller(other, tmp_path):
    engine, small = other
    env = engine.env | {"HF_HOME": str(tmp_path / "models"), "TORCH_HOME": str(tmp_path / "torch")}
    result = small("run", "--", "sh", "-c", "cat >run; ulimit -n; exit 7", cwd=tmp_path, env=env, stdin="hello")
    assert (result.status, result.out, (tmp_path / "run").read_text()) == (7, "4321\n", "hello"), result.err
    job = small("spec", "--for", engine.program, "--gpus", "0", "--", "touch", "job").ok().out
    call("sh", "-c", job, cwd=tmp_path, env=env).ok()
    assert (tmp_path / "job").stat().st_uid == os.getuid()


def test_a_layer_that_cannot_be_unpacked_is_an_error_and_leaves_no_image(other, tmp_path, monkeypatch):
    engine, small = other
    (tmp_path / "layer").write_bytes(b"".join(tar_stream({"file": b"data" * 1000}))[:1000])
    layer = LayerFile.of(tmp_path / "layer")
    monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
    for name in ("connect", "engine"):
        monkeypatch.setattr(daemon, name, getattr(daemon, name).__wrapped__)
    with pytest.raises(BuilderError, match="could not load"):
        load_image(LayerStack.starting_at(TAG, host_platform()).with_layer("cut", layer), f"{NAME}-cut:1", small.store)
    assert not daemon.inspect(f"{NAME}-cut:1")
