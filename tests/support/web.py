"""A mirror on loopback, with the faults that real ones have."""

import base64
import mimetypes
import re
import select
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import unquote


@dataclass
class Site:
    root: Path
    url: str = ""
    login: str | None = None
    """`user:password`, if the site wants one."""
    cut_after: dict[str, int] = field(default_factory=dict)
    """By file name: each reply breaks off after this many bytes."""
    replaced: dict[str, bytes | None] = field(default_factory=dict)
    """By file name: what is served instead; None for a 404."""
    ranges: bool = True
    requests: list[tuple[str, int]] = field(default_factory=list)
    """The file name and first byte of each GET."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        site = self.server.site
        if (
            site.login
            and self.headers.get("Authorization") != f"Basic {base64.b64encode(site.login.encode()).decode()}"
        ):
            return self.send_error(401)
        path = site.root / unquote(self.path.partition("?")[0]).lstrip("/")
        path = path / "index.html" if path.is_dir() else path
        data = site.replaced.get(path.name, path.read_bytes() if path.is_file() else None)
        if data is None:
            return self.send_error(404)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if site.ranges else None
        start = int(asked[1]) if asked else 0
        self.send_response(206 if asked else 200)
        if asked:
            size, data = len(data), data[: int(asked[2]) + 1 if asked[2] else None]
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{size}")
        self.send_header("Content-Type", mimetypes.guess_type(path.name)[0] or "application/octet-stream")
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command == "GET":
            site.requests.append((path.name, start))
            self.wfile.write(data[start:][: site.cut_after.get(path.name)])
        return None


@contextmanager
def serve(root, **faults):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(root, f"http://127.0.0.1:{server.server_port}", **faults)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.site
        finally:
            server.shutdown()


@contextmanager
def dead_address():
    """A port of our own that refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def flaky_link(target, should_break, *, times, answer=b""):
    """Passes connections on to HOST:PORT, and cuts the first `times` in which the client sends what `should_break`."""

    class Relay(BaseRequestHandler):
        def handle(self):
            host, port = target.split(":")
            with socket.create_connection((host, int(port))) as far, suppress(OSError):
                while ready := select.select([self.request, far], [], [], 30)[0]:
                    if not (data := ready[0].recv(65536)):
                        return
                    if ready[0] is self.request and server.breaks < times and should_break(data):
                        server.breaks += 1
                        self.request.sendall(answer)
                        if answer:  # closing with the body unread would reset the connection
                            select.select([self.request], [], [], 0.1)[0] and self.request.recv(65536)
                        return
                    (far if ready[0] is self.request else self.request).sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads, server.breaks, server.address = True, 0, f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
