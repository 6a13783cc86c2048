"""Puts the locked environment on the machine: it downloads what it can reach, and the rest is uploaded."""

import gzip
import re
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from torchkiln import progress
from torchkiln.clients import conda
from torchkiln.clients.pypi import public_index
from torchkiln.customize.requirements_file import local_path
from torchkiln.errors import ChildFailedError, MachineError
from torchkiln.files import sha256_bytes, sha256_json
from torchkiln.image.builder import Builder
from torchkiln.install import Environment, bundle_script, write_bundle
from torchkiln.lockfile import Entry
from torchkiln.matrix.mirrors import PYTORCH_INDEX, Mirror
from torchkiln.remote.ssh import Host, Machine
from torchkiln.remote.transfer import Folder

HUB = "https://huggingface.co"
_NAMED = r"x-(repo-commit|linked-|error-)|etag$|content-(type|length|range)$"
_NEEDS_UPLOAD = 75
_READY = ".torchkiln-ready"
_IN_USE = f"""[ -e "$1/{_READY}" ] || exit
for program in /proc/[0-9]*/exe; do [ "$program" -ef "$1/bin/python" ] && exit; done
"""
_GET = """get() {
    if command -v curl >/dev/null; then curl -fsSL --connect-timeout 5 --speed-time 20 --speed-limit 20000 "$1"
    else wget -q -T 20 --connect-timeout=5 -t 1 -O - "$1"; fi 2>/dev/null
}
"""
_FETCH_PYTHON = rf"""{_GET}
mkdir -p "$1" && cd "$1" && shift || exit
packages=$(cat)
largest=$(echo "$packages" | head -n 1 | cut -d ' ' -f 2)
# The channel that is first to send a megabyte.
best=$(for channel in "$@"; do
    {{ [ "$(get "$channel/$largest" | head -c 1000000 | wc -c)" -gt 0 ] && echo "$channel"; }} >>race.$$ 2>&1 &
    racers="$racers $!"
done
is_racing() {{ for each in $racers; do kill -0 $each 2>/dev/null && return; done; false; }}
while [ ! -s race.$$ ] && is_racing; do sleep 0.05; done
head -n 1 race.$$ 2>/dev/null; rm -f race.$$)
echo "$packages" | {{
    while read -r sha256 path; do
        {{
            whole() {{ [ "$(sha256sum 2>/dev/null <"$sha256")" = "$sha256  -" ]; }} 2>/dev/null
            whole || {{ [ -n "$best" ] && get "$best/$path" >"$sha256" && whole; }} || echo "$sha256"
        }} &
    done
    wait
}}
"""


@dataclass(frozen=True)
class RemoteInstall:
    builder: Builder
    environment: Environment
    host: Host
    machine: Machine
    mirrors: Sequence[Mirror]
    """Those that the machine may try. An address with credentials is not among them."""
    project_key: str

    @cached_property
    def prefix(self) -> str:
        """Projects with no packages or code of their own share one."""
        recipe = self.environment.recipe
        own = f"-{self.project_key}" if recipe.requirements or recipe.code else ""
        return f"{self.machine.base}/envs/{self.environment.identity.replace(' ', '-')}-{recipe.locks.flavor}{own}"

    @cached_property
    def _digest(self) -> str:
        files = {name: sha256_bytes(data) for name, data in self.environment.files.items()}
        return sha256_json([[wheel.sha256 for wheel in self.environment.wheels()], files, self.environment.activation])

    def bytes_needed(self) -> int:
        """0 if it is installed. Refuses a machine that it does not fit."""
        script = f'[ "$(cat "$1/{_READY}" 2>/dev/null)" = "$2" ] && [ -x "$1/bin/python" ]'
        if not self.host.call(script, self.prefix, self._digest)[0]:
            return 0
        if not self.host.call(_IN_USE, self.prefix)[0]:
            cause = f"the environment on {self.host.name} must be updated, and another folder's run is using it."
            raise MachineError(cause, "wait for it, or run `torchkiln runs stop --host …` in that folder.")
        check = bundle_script(self.environment, self.builder.store)
        script = 'sh -s -- --prefix "$1" --check && { du -sb "$1" 2>/dev/null || echo 0; }'
        status, output = self.host.call(script, self.prefix, stdin=check.rstrip() + b"\n")
        if status:
            raise ChildFailedError(status)
        return max(1, self.environment.bytes_needed() - int(output.split()[0]))

    def install(self, before_torch: Callable[[], None] | None = None) -> None:
        """`before_torch` is called once all else is installed, which is about a tenth of the bytes."""
        environment = self.environment
        store = Folder(self.host, f"{self.machine.base}/downloads-{self.project_key}", "rsync" in self.machine.programs)
        with progress.task(f"install {environment.name} on {self.host.name}"), ThreadPoolExecutor() as pool:
            has_python = not self.host.call('[ -e "$1/.torchkiln-python" ]', self.prefix)[0]
            uploads = pool.submit(self._upload_bundle, store, has_python)
            self._upload(store, [*self._private_wheels(), *([] if has_python else self._fetch_python(store))])
            uploads.result()
            if before_torch:
                self._run_installer(store, "--without-torch")
                before_torch()
            self._run_installer(store)
            # The run need not wait for the downloads' removal.
            script = f'echo "$3" >"$2/{_READY}"\nmv "$1" "$1.$$"\nrm -rf "$1".* </dev/null >/dev/null 2>&1 &'
            self.host.run("finish the install", script, store.path, self.prefix, self._digest)

    def _run_installer(self, store: Folder, *options: str) -> None:
        entries = {
            each.sha256: each for each in (*self.environment.recipe.locks.uv.entries, *self.environment.wheels())
        }
        script = 'store=$1 && shift && sh "$store/install.sh" --store="$store" --no-kernel --prefix "$@"'
        while (outcome := self.host.call(script, store.path, self.prefix, *options))[0] == _NEEDS_UPLOAD:
            if not entries.keys() >= (asked := set(outcome[1].decode().split())):
                raise MachineError(f"a wheel was damaged on {self.host.name} after its upload.", "run this again.")
            self._upload(store, [entries.pop(sha256) for sha256 in sorted(asked)])
        if outcome[0]:
            raise ChildFailedError(outcome[0])

    def _upload_bundle(self, store: Folder, has_python: bool) -> None:
        """With the scripts and the runtime, and no download."""
        cell, default = self.environment.recipe.locks.cell, public_index()
        indexes = [
            {
                "pip": mirror.pip or default,
                "torch": (mirror.torch or PYTORCH_INDEX).replace("{cuda}", cell.cuda_tag)
                if cell.index == "pytorch"
                else None,
                "torch_flat": mirror.torch_flat,
            }
            for mirror in self.mirrors
        ]
        self.builder.fetcher(self.environment.recipe).fetch(self.environment.recipe.locks.micromamba.entries)
        with self.builder.store.scratch() as scratch:
            write_bundle(
                self.environment,
                self.builder.store,
                scratch / "install.sh",
                wheels=[],
                indexes=indexes,
                has_python=has_python,
            )
            content = gzip.compress((scratch / "install.sh").read_bytes(), 1)
        script = f'mkdir -p "$1"\nrm -f "$2/{_READY}"\ngzip -d >"$1/install.new"\nmv "$1/install.new" "$1/install.sh"'
        self.host.run("take the installer", script, store.path, self.prefix, stdin=content)

    def _fetch_python(self, store: Folder) -> list[Entry]:
        """Returns the packages that the machine could not get."""
        packages = sorted(self.environment.recipe.locks.python.entries, key=lambda package: -package.size)
        can_download = self.machine.programs & {"curl", "wget"}
        channels = dict.fromkeys(conda.address_of(mirror.conda) for mirror in self.mirrors if can_download)
        listing = "".join(f"{package.sha256} {package.path}\n" for package in packages)
        missing = self.host.call(_FETCH_PYTHON, store.path, *channels, stdin=listing.encode())[1].decode().split()
        return [package for package in packages if package.sha256 in missing]

    def _private_wheels(self) -> list[Entry]:
        """Built here, or perhaps from a private index, whose names and credentials do not travel."""
        recipe = self.environment.recipe
        folders = [folder for link in recipe.sources.find_links if (folder := local_path(link))]
        is_private = recipe.sources.indexes or len(folders) < len(recipe.sources.find_links)
        return [
            each
            for each in recipe.requirements
            if is_private or any((folder / each.filename).exists() for folder in folders)
        ]

    def _upload(self, store: Folder, entries: Sequence[Entry]) -> None:
        if entries:
            self.builder.fetcher(self.environment.recipe).fetch(entries)
            there, files = store.listing(), {entry.sha256: self.builder.store.path(entry.sha256) for entry in entries}
            missing = {name: path for name, path in files.items() if there.get(name, (-1, 0))[0] != path.stat().st_size}
            store.send(missing, "upload what the machine cannot download")


def public_mirrors(mirrors: Sequence[Mirror]) -> list[Mirror]:
    return [mirror for mirror in mirrors if not re.search(r"\$\{|\?|://[^/\s\"]*@|file://", mirror.model_dump_json())]


@contextmanager
def hub_relay(hub: str) -> Iterator[int]:
    """A port on loopback that passes requests on to the hub, and to nothing else. It adds no token."""
    session = httpx2.Client(verify=ssl.create_default_context(), timeout=60)

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not self.path.startswith("/") or self.path.startswith("//"):
                return self.send_error(400)
            headers = {name: self.headers[name] for name in ("Range", "Authorization") if name in self.headers}
            headers["Accept-Encoding"] = "identity"
            url = hub.rstrip("/") + self.path
            with (
                suppress(httpx2.HTTPError, OSError),
                session.stream(self.command, url, headers=headers, follow_redirects=True) as reply,
            ):
                self.send_response(reply.status_code)
                # The first reply names the file's commit and hash, and the last one has its content.
                named = {
                    k: v for each in (*reply.history, reply) for k, v in each.headers.items() if re.match(_NAMED, k)
                }
                for name, value in named.items():
                    if not name.startswith("content-") or name in reply.headers:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.writelines(reply.iter_raw())
            return None

        do_HEAD = do_GET

        def log_message(self, *arguments: object) -> None:
            """It would mix with the progress."""

    with session, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
