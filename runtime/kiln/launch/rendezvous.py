"""Where the nodes' supervisors wait for each other, so that each attempt begins and ends on all nodes together.

torchrun's own rendezvous cannot do that: its store dies with node 0, and it restarts after any failure.
"""

import secrets
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from kiln.errors import InputError, KilnError
from kiln.launch.connection import Connection
from kiln.launch.outcome import Ending, Outcome, decisive
from kiln.launch.platforms import Cluster

POLL_SECONDS = 0.1
_SECONDS_TO_WIND_DOWN = 45
_SECONDS_BETWEEN_NOTICES = 60


@dataclass(frozen=True)
class Past:
    """What a job has been through. A node that is started again learns it from the others."""

    job: str = field(default_factory=lambda: secrets.token_hex(8))
    restarts: int = 0
    cause: str = ""
    """Of the last restart."""


@dataclass(frozen=True)
class Start:
    port: int
    """For this attempt's torchrun."""
    interface: str | None
    """The one that reaches the other nodes."""
    past: Past


class Rendezvous(ABC):
    def __init__(self, cluster: Cluster, *, silence: float, patience: float) -> None:
        self._cluster, self._silence, self._patience = cluster, silence, patience
        self._lines: dict[int, Connection] = {}
        """Node 0 has one to each node, and each node one to node 0."""

    def wait_for_all(self, past: Past, is_called_off: Callable[[], object]) -> Start | None:
        began, notices = time.monotonic(), 0
        while not (start := self._try_to_start(past)):
            if is_called_off():
                return None
            waited = time.monotonic() - began
            if waited > self._patience:
                fix = "start the command on every machine, and let them reach that port; or raise --join-timeout."
                raise KilnError(f"gave up after {waited:.0f} s of waiting for {self._awaited()}.", fix)
            if waited > 2 + notices * _SECONDS_BETWEEN_NOTICES:
                notices += 1
                print(f"waiting for {self._awaited()}", file=sys.stderr, flush=True)
            time.sleep(POLL_SECONDS)
        return start

    def is_ending(self) -> bool:
        """Elsewhere. Call it often: it keeps the lines alive."""
        for line in self._lines.values():
            line.listen()
        self._lines = {node: line for node, line in self._lines.items() if "left" not in line.heard}
        return any(line.down or "ending" in line.heard for line in self._lines.values())

    def announce(self, **news: object) -> None:
        for line in self._lines.values():
            line.say(**news)

    def signal_elsewhere(self) -> int | None:
        return next((line.heard["signal"] for line in self._lines.values() if "signal" in line.heard), None)

    @abstractmethod
    def settle(self, own: Outcome) -> Outcome:
        """The attempt's outcome, the same on every node that can still be reached."""

    def leave(self) -> None:
        """With success, which is no reason for the others to end."""
        self.announce(left=True)
        self._hang_up()

    @abstractmethod
    def _try_to_start(self, past: Past) -> Start | None: ...

    @abstractmethod
    def _awaited(self) -> str: ...

    def _outcomes_heard(self) -> list[Outcome]:
        deadline = time.monotonic() + _SECONDS_TO_WIND_DOWN
        while time.monotonic() < deadline and not all(
            line.down or "outcome" in line.heard for line in self._lines.values()
        ):
            self.is_ending()
            time.sleep(POLL_SECONDS)
        return [
            Outcome(**line.heard["outcome"])
            if "outcome" in line.heard
            else Outcome(Ending.CRASHED, cause=f"node {node} {line.down or 'does not answer'}.")
            for node, line in self._lines.items()
        ]

    def _hang_up(self) -> None:
        for line in self._lines.values():
            line.listen()  # closing with unread heartbeats would reset the connection, and lose the last words
            line.close()
        self._lines = {}


class RendezvousServer(Rendezvous):
    """Node 0's side."""

    def __init__(self, cluster: Cluster, *, silence: float, patience: float) -> None:
        super().__init__(cluster, silence=silence, patience=patience)
        self._door = _listener(cluster.port) if cluster.nodes > 1 else None
        self._arrivals: list[Connection] = []

    def is_ending(self) -> bool:
        for node in self._waiting().keys() & self._lines.keys():
            self._lines[node].close("has started again")
        return super().is_ending()

    def settle(self, own: Outcome) -> Outcome:
        verdict = decisive([own, *self._outcomes_heard()])
        self.announce(outcome=asdict(verdict))
        self._hang_up()
        return verdict

    def _try_to_start(self, past: Past) -> Start | None:
        waiting = self._waiting()
        if len(waiting) < self._cluster.nodes - 1:
            return None
        self._lines, self._arrivals = waiting, []
        pasts = [past, *(Past(**line.heard["past"]) for line in waiting.values())]
        # Some nodes may be on this machine, and would tell the rest to call its loopback.
        interface = next((name for line in waiting.values() if (name := line.interface()) != "lo"), "lo")
        start = Start(_free_port(), interface, max(pasts, key=lambda past: (past.restarts, bool(past.cause))))
        self.announce(start=asdict(start))
        return start

    def _awaited(self) -> str:
        missing = sorted(set(range(1, self._cluster.nodes)) - self._waiting().keys())
        return f"node {', '.join(map(str, missing))} of {self._cluster.nodes} to reach port {self._cluster.port} here"

    def _waiting(self) -> dict[int, Connection]:
        """Of two that claim one place, the later is the living one."""
        with suppress(OSError):
            while self._door:
                self._arrivals.append(Connection(self._door.accept()[0], self._silence))
        for line in self._arrivals:
            line.listen()
            if line.heard.get("nodes", self._cluster.nodes) != self._cluster.nodes:
                line.say(refused=self._cluster.nodes)
        self._arrivals = [line for line in self._arrivals if not line.down]
        fitting = [line for line in self._arrivals if line.heard.get("nodes") == self._cluster.nodes]
        return {line.heard["node"]: line for line in fitting if line.heard.get("node") in range(1, self._cluster.nodes)}


class RendezvousClient(Rendezvous):
    def settle(self, own: Outcome) -> Outcome:
        self.announce(outcome=asdict(own))
        verdict = decisive([*self._outcomes_heard(), own])
        self._hang_up()
        return verdict

    def _try_to_start(self, past: Past) -> Start | None:
        cluster = self._cluster
        if not self._lines or self._lines[0].down:
            try:
                self._lines = {
                    0: Connection(socket.create_connection((cluster.address, cluster.port), 2), self._silence)
                }
            except OSError:  # its name may not even exist yet
                time.sleep(0.5)
                return None
            self._lines[0].say(node=cluster.node, nodes=cluster.nodes, past=asdict(past))
        self.is_ending()
        heard = self._lines[0].heard
        if "refused" in heard:
            cause = f"node 0 is in a job of {heard['refused']} nodes, and this node in one of {cluster.nodes}."
            raise InputError(cause, "give every machine the same number, and each job a port of its own.")
        if not (start := heard.get("start")):
            return None
        own = self._lines[0].interface()
        return Start(start["port"], start["interface"] if own == "lo" else own, Past(**start["past"]))

    def _awaited(self) -> str:
        is_connected = self._lines and not self._lines[0].down
        return "the other nodes" if is_connected else f"node 0 at {self._cluster.address}:{self._cluster.port}"


def _listener(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    try:
        door = socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}.", "set MASTER_PORT to a free one.") from None
    door.setblocking(False)
    return door


def _free_port() -> int:
    with _listener(0) as door:
        return door.getsockname()[1]
