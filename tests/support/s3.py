"""A real S3 server (seaweedfs) on loopback, and a link to it that can be cut."""

import json
import select
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
import s3fs

from kiln.sync.manifest import Manifest
from tests.support.commands import CHECKOUT

WEED = CHECKOUT / ".venv/conda/bin/weed"
KEY, SECRET, READER = "test-key", "test-secret-never-shown", "reader-key"
KEYS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
USERS = json.dumps(
    {
        "identities": [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin", "Read", "List", "Write"]), (READER, ["Read", "List"]))
        ]
    }
)
OPTIONS = ["-s3", "-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=500", "-volume.max=100"]
OPTIONS += ["-master.electionTimeout=1s", "-volume.minFreeSpace=0", "-s3.domainName=example.test"]
_PORT = pytest.StashKey[int]()


def client(url):
    options = {"request_checksum_calculation": "when_required", "retries": {"total_max_attempts": 1}}
    return s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=url,
        use_listings_cache=False,
        config_kwargs=options,
        client_kwargs={"region_name": "us-east-1"},
    )


def make_bucket(fs, name):
    """Waits until the server takes two files in a row. It takes the first at once, then none for 15 s."""
    deadline = time.monotonic() + 120
    while True:
        try:
            with suppress(FileExistsError):
                fs.mkdir(name)
            for _ in range(2):
                fs.pipe_file(f"{name}/ready", b"x" * 10_000)
            return fs.rm_file(f"{name}/ready")
        except Exception:
            assert time.monotonic() < deadline
            time.sleep(0.3)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, pytestconfig):
    """Each conftest.py that imports this gets a fixture of its own, and they share one server."""
    if _PORT not in pytestconfig.stash:
        pytestconfig.add_cleanup((held := ExitStack()).close)
        pytestconfig.stash[_PORT] = held.enter_context(running_server(tmp_path_factory.mktemp("weed")))
    return pytestconfig.stash[_PORT]


@contextmanager
def running_server(folder):
    assert WEED.exists(), "run `make test-ci` once: it installs seaweedfs"
    folder.mkdir(exist_ok=True)
    (folder / "users.json").write_text(USERS)
    names = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as held:
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    command = [WEED, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=users.json", *OPTIONS]
    command += [f"{name}={port}" for name, port in ports.items()]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            make_bucket(client(f"http://127.0.0.1:{ports['-s3.port']}"), "tests")
            yield ports["-s3.port"]
        finally:
            server.kill()
            for port in ports.values():  # no option moves these
                for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    left.unlink()


class Link(ThreadingTCPServer):
    """The way to the server. `allowance` is how many more bytes it carries before it goes down."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.allowance, self.carried = port, float("inf"), 0
        self.fs, self.path = client(f"http://127.0.0.1:{port}"), f"tests/{uuid.uuid4().hex[:8]}"
        self.address = f"s3://{self.path}"
        self.variables = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_address[1]}"}

    def cut(self, after=0):
        self.allowance = after

    def restore(self):
        self.allowance = float("inf")

    def objects(self):
        return sorted(key.removeprefix(f"{self.path}/") for key in self.fs.find(self.path))

    def manifests(self):
        """The newest last. They are read past the link."""
        found = []
        for key in (key for key in self.objects() if "/save-" in key):
            with suppress(FileNotFoundError):  # it has just been pruned
                found.append(Manifest.from_json(json.loads(self.fs.cat_file(f"{self.path}/{key}"))))
        return found

    def newest_step(self):
        return max((manifest.step for manifest in self.manifests()), default=-1)


class _Relay(BaseRequestHandler):
    def handle(self):
        link = self.server
        with socket.create_connection(("127.0.0.1", link.port)) as far, suppress(OSError):
            while ready := select.select([self.request, far], [], [], 60)[0]:
                if not (data := ready[0].recv(65536)) or link.allowance <= 0:
                    return
                link.allowance, link.carried = link.allowance - len(data), link.carried + len(data)
                (far if ready[0] is self.request else self.request).sendall(data)


@contextmanager
def linked(port):
    with Link(port) as link:
        threading.Thread(target=link.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield link
        finally:
            link.shutdown()


@pytest.fixture
def s3(s3_server, monkeypatch):
    with linked(s3_server) as link:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.delenv(name, raising=False)
        for name, value in link.variables.items():
            monkeypatch.setenv(name, value)
        yield link
