"""A connection between two nodes' supervisors: JSON lines, and a heartbeat."""

import json
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

_HEARTBEAT_SECONDS = 1
_LONGEST_MESSAGE = 2**20


class Connection:
    def __init__(self, connection: socket.socket, silence: float, *, heartbeats: bool = True) -> None:
        self.received: dict[str, Any] = {}
        """Every message from the peer, merged. Each key is sent once."""
        self.down: str | None = None
        self._connection, self._silence, self._has_heartbeats = connection, silence, heartbeats
        self._unread = b""
        self._received_at = self._sent_at = time.monotonic()
        connection.setblocking(False)

    def send(self, **message: Any) -> None:
        self._sent_at = time.monotonic()
        with suppress(OSError):  # `poll` detects the broken connection
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def poll(self) -> None:
        if self.down:
            return
        try:
            while len(self._unread) < _LONGEST_MESSAGE and (chunk := self._connection.recv(65536)):
                self._received_at = time.monotonic()
                *lines, self._unread = (self._unread + chunk).split(b"\n")
                for line in lines:
                    self.received.update(json.loads(line))
            self.close()
        except BlockingIOError:
            if time.monotonic() - self._received_at > self._silence:
                self.close(f"has been silent for {self._silence:.0f} s")
            elif self._has_heartbeats and time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
                self.send()
        except (OSError, ValueError, TypeError):  # including garbage from a port scanner
            self.close()

    def close(self, why: str = "has disconnected") -> None:
        self.down = self.down or why
        self._connection.close()

    def own_address(self) -> str:
        return self._connection.getsockname()[0].removeprefix("::ffff:")

    def interface(self) -> str | None:
        """The network interface that reaches the peer."""
        with suppress(OSError):
            if (own := self.own_address()).startswith("127."):
                return "lo"
            return next(
                (name for name, found in psutil.net_if_addrs().items() if own in {it.address for it in found}), None
            )
        return None
