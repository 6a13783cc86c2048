import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln import storage
from kiln.data.sources import staged
from kiln.errors import InputError
from kiln.settings.value_types import Address
from kiln.storage import Bucket, Unreachable
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.training import contents, read_json


@pytest.fixture
def stage(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PAUSES", ())

    def as_a_new_command(name=""):
        monkeypatch.setenv("KILN_STAGED", "")
        return staged(Address.parse(f"{s3.address}/{name}"), tmp_path / "cache")

    return as_a_new_command


@pytest.mark.ci
def test_the_copy_mirrors_the_bucket_and_downloads_only_changes(s3, stage, image_folder):
    (image_folder / "red/猫 #1 [a].png").write_bytes(random.Random(0).randbytes(500_000))
    for name, data in contents(image_folder).items():
        s3.fs.pipe_file(f"{s3.path}/pets/{name}", data)
    s3.fs.pipe_file(f"{s3.path}/pets-old/1.png", b"beside it")
    assert contents(stage("pets/")) == contents(image_folder)

    s3.fs.pipe_file(f"{s3.path}/pets/red/0.png", b"new")
    s3.fs.rm(f"{s3.path}/pets/blue", recursive=True)
    s3.carried = 0
    copy = stage("pets")
    assert s3.carried < 100_000
    assert (copy / "red/0.png").read_bytes() == b"new"
    assert sorted(path.name for path in copy.iterdir()) == ["green", "red"]


@pytest.mark.ci
def test_an_interrupted_download_resumes_and_is_not_used_until_complete(s3, stage, monkeypatch, capsys):
    monkeypatch.setattr(storage, "PART_BYTES", 2**18)
    data = random.Random(0).randbytes(8 * 2**20)
    s3.fs.pipe_file(f"{s3.path}/corpus.txt", data)
    s3.cut(after=6 * 2**20)
    for _ in range(2):
        with pytest.raises(Unreachable):
            stage("corpus.txt")
    s3.restore()
    s3.carried = 0
    assert stage("corpus.txt").read_bytes() == data
    assert s3.carried < 3 * 2**20
    s3.cut()
    assert stage("corpus.txt").read_bytes() == data
    assert "the copy on this machine is used" in capsys.readouterr().err


@pytest.mark.ci
def test_a_wrong_address_is_refused(s3, stage, tmp_path):
    with pytest.raises(InputError, match="there is nothing at"):
        stage("typo")
    assert "there is no bucket" in kiln("data", "s3://no-such-bucket/x", cwd=tmp_path, status=2).stderr
    assert "AWS_CA_BUNDLE" in kiln("data", s3.address, cwd=tmp_path, status=2, AWS_CA_BUNDLE="").stderr


@pytest.mark.ci
def test_train_reads_a_bucket_as_it_reads_a_folder(s3, image_folder, tmp_path):
    for name, data in contents(image_folder).items():
        s3.fs.pipe_file(f"{s3.path}/pictures/{name}", data)
    address, flags = f"{s3.address}/pictures", ["--model=small-cnn", "--max-steps=2", "--deterministic"]
    assert kiln_json("data", address, cwd=tmp_path)["samples"] == 36
    assert kiln_json("train", "--data", address, *flags, cwd=tmp_path)["status"] == "done"
    assert read_json(tmp_path / "runs/pictures-small-cnn/settings.json")["data"] == address
    assert "this run is finished" in kiln("train", "--data", image_folder, *flags, cwd=tmp_path).stdout


@pytest.mark.ci
def test_oss_is_addressed_by_host_name(s3, monkeypatch):
    """Signing an address sends nothing."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://oss-cn-test.aliyuncs.com")
    assert Bucket(Address("s3://pets/run")).fs.sign("pets/run").startswith("https://pets.oss-cn-test.aliyuncs.com/run?")


@pytest.mark.ci
@pytest.mark.parametrize("host", ["tests.example.test", "minio.other.test"], ids=["one bucket's", "a whole server's"])
def test_a_custom_domain_is_addressed_as_it_answers(s3, monkeypatch, host):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *rest, **more: resolve("127.0.0.1", *rest, **more))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}:{s3.server_address[1]}")
    bucket = Bucket(Address(s3.address))
    bucket.write("猫 one/a", b"content")
    assert (s3.objects(), list(bucket.list()), bucket.read("猫 one/a")) == (["猫 one/a"], ["猫 one/a"], b"content")


@pytest.mark.ci
def test_a_public_endpoint_that_oss_forbids_is_explained(s3, monkeypatch):
    class Forbidding(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(400)
            self.end_headers()
            self.wfile.write(b"<Error><Code>PublicEndpointForbidden</Code></Error>")

    with HTTPServer(("127.0.0.1", 0), Forbidding) as server, pytest.raises(InputError, match="custom domain"):
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        Bucket(Address("s3://pets/run")).list()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["", ".", "..", "a", "猫", "a b", "...", "x" * 300]), min_size=1, max_size=4))
def test_no_object_lands_outside_its_folder(tmp_path_factory, parts):
    top = tmp_path_factory.getbasetemp()
    try:
        path = storage.below(top, "/".join(parts))
    except InputError:
        assert {"", ".", "..", "x" * 300} & set(parts)
    else:
        assert path.resolve().relative_to(top).parts == tuple(parts)
