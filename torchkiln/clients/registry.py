"""A registry, through crane, and signatures, through cosign. Both read Docker's and Podman's logins."""

import functools
import json
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

from torchkiln.clients import daemon, process
from torchkiln.errors import BuilderError, MachineError

_DOCKER_HUB = "https://index.docker.io/v1/"
_CERTIFICATES = [f"{root}/{name}/certs.d" for root in ("/etc", "~/.config") for name in ("docker", "containers")]


@functools.cache
def _connection_settings(host: str) -> tuple[dict[str, str], bool]:
    """The engine's certificates and proxy for a host, as variables, and whether it lists the host as insecure."""
    try:
        info = daemon.connect().info()
    except MachineError:  # a pushed image can be checked with no engine
        info = {}
    folders = [os.environ.get("SSL_CERT_DIR", "/etc/ssl/certs")]
    folders += [str(Path(folder, host).expanduser()) for folder in _CERTIFICATES]
    env = {"SSL_CERT_DIR": ":".join(folders)}
    proxies = {"HTTP_PROXY": "HttpProxy", "HTTPS_PROXY": "HttpsProxy", "NO_PROXY": "NoProxy"}
    if not any(name.upper() in proxies for name in os.environ):
        # The daemon shows a proxy's password as xxxxx.
        env |= {name: info[key] for name, key in proxies.items() if info.get(key) and "xxxxx" not in info[key]}
    return env, _is_insecure(host, info.get("RegistryConfig") or {})


def _is_insecure(host: str, settings: dict[str, Any]) -> bool:
    if listed := (settings.get("IndexConfigs") or {}).get(host):
        return not listed["Secure"]
    networks = [ip_network(text, strict=False) for text in settings.get("InsecureRegistryCIDRs") or ()]
    try:
        found = socket.getaddrinfo(host.partition(":")[0], None)
    except OSError:  # only a proxy may know the name
        return False
    return any(ip_address(entry[4][0]) in network for entry in found for network in networks)


@contextmanager
def _login_for(reference: str) -> Iterator[dict[str, str]]:
    """Variables that give crane and cosign Podman's login. They read it only if Docker has no file of settings at all,
    and look for Docker Hub under another name."""
    host = reference.partition("/")[0]
    key = _DOCKER_HUB if host in ("docker.io", "index.docker.io") else host
    docker = _read_settings(Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json"))
    known = {re.sub(r"^\w+://|/.*", "", name) for name in (*docker.get("auths", {}), *docker.get("credHelpers", {}))}
    folders = (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    files = [os.environ.get("REGISTRY_AUTH_FILE"), *(f"{folder}/containers/auth.json" for folder in folders if folder)]
    files.append(f"/run/containers/{os.getuid()}/auth.json")
    # Podman may log in to a namespace; the longest match wins.
    logins = (_read_settings(Path(file)).get("auths", {}) for file in files if file)
    login = next(
        (
            each[name]
            for each in logins
            for name in sorted(each, key=len, reverse=True)
            if reference.startswith(f"{name}/")
        ),
        None,
    )
    if not login or re.sub(r"^\w+://|/.*", "", key) in known:
        yield {}
        return
    with tempfile.TemporaryDirectory() as private:
        Path(private, "config.json").write_text(json.dumps({"auths": {key: login}}))
        yield {"DOCKER_CONFIG": private}


def _read_settings(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # crane reports a damaged file
        return dict(json.loads(file.expanduser().read_bytes()))
    return {}


@dataclass(frozen=True)
class Crane:
    program: Path

    def push(self, layout: Path, reference: str, on_blob: Callable[[str], None]) -> None:
        """Skips the blobs that the registry has, and retries a failed one while the others continue."""

        def on_line(line: str) -> bool:
            if found := re.search(r"(?:pushed|existing|mounted) blob: (sha256:\w+)", line):
                on_blob(found[1])
            return bool(found)

        self._run(["push", str(layout)], reference, on_line)

    def digest(self, reference: str) -> str:
        return self._run(["digest"], reference).split()[-1]

    def manifest(self, reference: str) -> str:
        output = self._run(["manifest"], reference)
        return output[output.index("{") :]

    def config(self, reference: str) -> str:
        output = self._run(["config"], reference)
        return output[output.index("{") :]

    def blob(self, reference: str) -> bytes:
        env, insecure = _connection_settings(reference.partition("/")[0])
        with _login_for(reference) as login:
            command = [str(self.program), "blob", *(["--insecure"] if insecure else []), "--", reference]
            done = subprocess.run(command, env=os.environ | env | login, capture_output=True, check=False)
        if done.returncode:
            raise process.ClientError(done.stderr.decode(errors="replace"))
        return done.stdout

    def _run(self, words: Sequence[str], reference: str, on_line: Callable[[str], bool] = lambda line: False) -> str:
        env, insecure = _connection_settings(reference.partition("/")[0])
        options = ["--insecure"] if insecure else []
        with _login_for(reference) as login:
            command = [str(self.program), *words, *options, "--", reference]
            return process.run(command, cwd=Path.cwd(), env=env | login, on_line=on_line)


@dataclass(frozen=True)
class Cosign:
    program: Path
    key: str | None
    """A file or a KMS URI. With a key, nothing goes to Sigstore's public log; without one, signing is keyless."""
    identity: str | None = None
    issuer: str | None = None

    def sign(self, reference: str, sbom: Path) -> None:
        # Harbor before 2.15 shows cosign 3's own format as unsigned, and some registries refuse its media types.
        how = ["--new-bundle-format=false", "--use-signing-config=false"]
        how += [f"--key={self.key}", "--tlog-upload=false"] if self.key else []
        for words in (["sign"], ["attest", "--type=cyclonedx", f"--predicate={sbom}"]):
            command, env = self._command([*words, "--yes", *how], reference)
            with _login_for(reference) as login:
                # On the user's terminal: it may ask for the key's password, or for a login.
                status = subprocess.run(command, env=os.environ | env | login, stdout=2, check=False).returncode
            if status:
                raise BuilderError(
                    f"{reference} is pushed, but cosign could not {words[0]} it; its reason is above.",
                    "check --key and COSIGN_PASSWORD, and that the registry accepts OCI artifacts; then push again.",
                )

    def verify(self, reference: str) -> None:
        """Verify the signature and the SBOM's attestation. Raises ClientError."""
        keyless = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        how = [f"--key={self.key}", "--insecure-ignore-tlog"] if self.key else keyless
        for words in (["verify"], ["verify-attestation", "--type=cyclonedx"]):
            command, env = self._command([*words, *how], reference)
            with _login_for(reference) as login:
                process.run(command, cwd=Path.cwd(), env=env | login)

    def _command(self, words: Sequence[str], reference: str) -> tuple[list[str], dict[str, str]]:
        env, insecure = _connection_settings(reference.partition("/")[0])
        options = ["--allow-insecure-registry", "--allow-http-registry"] if insecure else []
        return [str(self.program), *words, *options, "--", reference], env
