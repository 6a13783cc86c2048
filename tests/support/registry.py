"""Debian's docker-registry, on loopback."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import bcrypt

from tests.support.commands import call
from tests.support.web import dead_address


@contextmanager
def registry(folder, *, login=None, read_only=False, inside=(), certificates=None):
    """Yields HOST:PORT. `login` is (user, password). `inside` starts it in the network of another engine.

    With `certificates`, a folder from `write_certificates`, it speaks TLS and asks for a client certificate.
    """
    with dead_address() as address:
        pass
    folder.mkdir(parents=True, exist_ok=True)
    storage = {
        "filesystem": {"rootdirectory": str(folder / "data")},
        "maintenance": {"readonly": {"enabled": read_only}},
    }
    settings = {"version": 0.1, "storage": storage, "http": {"addr": address}}
    if certificates:
        own = str(certificates / "ca.crt")
        settings["http"]["tls"] = {"certificate": own, "key": str(certificates / "client.key"), "clientcas": [own]}
    if login:
        (folder / "htpasswd").write_text(f"{login[0]}:{bcrypt.hashpw(login[1].encode(), bcrypt.gensalt(4)).decode()}\n")
        settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(settings))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*inside, "docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        _wait_for(address, server, folder / "log")
        yield address
    finally:
        server.terminate()
        server.wait()


def write_certificates(folder):
    """As a host's folder in certs.d. One self-signed certificate is the authority's, the server's and the client's."""
    folder.mkdir(parents=True)
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / "client.key", "-out", folder / "ca.crt"]
    call("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files).ok()
    shutil.copyfile(folder / "ca.crt", folder / "client.cert")
    return folder


def _wait_for(address, server, log):
    for _ in range(300):
        assert server.poll() is None, log.read_text()
        # Its own table of sockets, since it may be in another network.
        if f":{int(address.split(':')[1]):04X} 00000000:0000 0A" in Path(f"/proc/{server.pid}/net/tcp").read_text():
            return
        time.sleep(0.1)
    raise TimeoutError(log.read_text())
