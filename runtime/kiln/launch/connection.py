"""A connection between two nodes' supervisors: JSON lines, and a heartbeat."""

import fcntl
import json
import socket
import time
from contextlib import suppress
from typing import Any

_BEAT_SECONDS = 1
_LONGEST_MESSAGE = 2**20
_SIOCGIFADDR = 0x8915


class Connection:
    def __init__(self, connection: socket.socket, silence: float) -> None:
        self.heard: dict[str, Any] = {}
        """All that the other end has said. Each key is said once."""
        self.down: str | None = None
        self._connection, self._silence = connection, silence
        self._unread = b""
        self._heard_at = self._spoke_at = time.monotonic()
        connection.setblocking(False)

    def say(self, **message: Any) -> None:
        self._spoke_at = time.monotonic()
        with suppress(OSError):  # listening finds out
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def listen(self) -> None:
        if self.down:
            return
        try:
            while len(self._unread) < _LONGEST_MESSAGE and (chunk := self._connection.recv(65536)):
                self._heard_at = time.monotonic()
                *lines, self._unread = (self._unread + chunk).split(b"\n")
                for line in lines:
                    self.heard.update(json.loads(line))
            self.close()
        except BlockingIOError:
            if time.monotonic() - self._heard_at > self._silence:
                self.close(f"has been silent for {self._silence:.0f} s")
            elif time.monotonic() - self._spoke_at > _BEAT_SECONDS:
                self.say()
        except (OSError, ValueError, TypeError):  # also a port scanner's talk
            self.close()

    def close(self, why: str = "is gone") -> None:
        self.down = self.down or why
        self._connection.close()

    def interface(self) -> str | None:
        """The one that reaches the other end."""
        with suppress(OSError), socket.socket() as ipv4:
            own = self._connection.getsockname()[0].removeprefix("::ffff:")
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    answer = fcntl.ioctl(ipv4, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                    if socket.inet_ntoa(answer[20:24]) == own:
                        return name
        return None
