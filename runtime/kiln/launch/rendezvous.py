"""Where the nodes' supervisors wait for each other, so that each attempt starts and ends on all of them.

torchrun's own rendezvous cannot do that: its store dies with node 0, and it restarts after any failure.
"""

import ipaddress
import json
import secrets
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from kiln.errors import InputError, KilnError
from kiln.launch.platforms import LOOPBACK, Cluster
from kiln.launch.rank import Ending, Outcome, root_cause

_HEARTBEAT_SECONDS = 1
_LONGEST_MESSAGE = 2**20

POLL_SECONDS = 0.1
_SECONDS_TO_WIND_DOWN = 45
_SECONDS_BETWEEN_NOTICES = 60


class Connection:
    def __init__(self, connection: socket.socket, peer_timeout: float, *, heartbeats: bool = True) -> None:
        self.received: dict[str, Any] = {}
        """Every message from the peer, merged. Each key is sent once."""
        self.down: str | None = None
        self._connection, self._peer_timeout, self._has_heartbeats = connection, peer_timeout, heartbeats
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
            if time.monotonic() - self._received_at > self._peer_timeout:
                self.close(f"has been silent for {self._peer_timeout:.0f} s")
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


@dataclass(frozen=True)
class RestartHistory:
    """A job's restart history. A restarted node gets it from the other nodes."""

    job: str = field(default_factory=lambda: secrets.token_hex(8))
    restarts: int = 0
    cause: str = ""
    """Of the last restart."""


@dataclass(frozen=True)
class Start:
    port: int
    """For this attempt's torchrun."""
    interface: str | None
    """The network interface that reaches the other nodes."""
    past: RestartHistory
    address: str = ""
    """Node 0's on that interface, where its store listens. Empty if the nodes reach it in different ways."""


class Rendezvous(ABC):
    def __init__(self, cluster: Cluster, *, peer_timeout: float, join_timeout: float) -> None:
        self.cluster, self._peer_timeout, self._join_timeout = cluster, peer_timeout, join_timeout
        self.ended: Outcome | None = None
        """How the job has ended, while this node was waiting to join."""
        self.has_finished_node = False
        """Whether a node has left after a success, so that it would miss another attempt."""
        self._peers: dict[int, Connection] = {}
        """Node 0 is connected to every node, and the other nodes only to node 0."""
        self._announced: set[str] = set()

    def wait_for_all(self, past: RestartHistory, is_cancelled: Callable[[], object]) -> Start | None:
        began, notices = time.monotonic(), 0
        while not (start := self.try_to_start(past)):
            if self.ended or is_cancelled():
                return None
            waited = time.monotonic() - began
            if waited > self._join_timeout:
                fix = "start the command on every node and make that port reachable, or raise --join-timeout."
                raise KilnError(f"gave up after {waited:.0f} s of waiting for {self._awaited()}.", fix)
            if waited > 2 + notices * _SECONDS_BETWEEN_NOTICES:
                notices += 1
                print(f"waiting for {self._awaited()}", file=sys.stderr, flush=True)
            time.sleep(POLL_SECONDS)
        return start

    def is_ending(self) -> bool:
        """Whether the attempt is ending on another node. Call it often: it sends the heartbeats."""
        for peer in self._peers.values():
            peer.poll()
        self.has_finished_node |= any("left" in peer.received for peer in self._peers.values())
        self._peers = {node: peer for node, peer in self._peers.items() if "left" not in peer.received}
        return any(peer.down or "ending" in peer.received for peer in self._peers.values())

    def announce(self, **news: object) -> None:
        """Each key is sent once in an attempt."""
        news, self._announced = {key: news[key] for key in news.keys() - self._announced}, self._announced | news.keys()
        for peer in self._peers.values() if news else ():
            peer.send(**news)

    def heard(self, key: str) -> Any:
        """What another node has announced under this key, if any has."""
        return next((peer.received[key] for peer in self._peers.values() if key in peer.received), None)

    @abstractmethod
    def settle(self, own: Outcome) -> Outcome:
        """The attempt's outcome, the same on every node that can still be reached."""

    def leave(self) -> None:
        """Leaves after a success, without making the other nodes stop."""
        self.announce(left=True)
        self.close()

    def close(self) -> None:
        self._disconnect()

    @abstractmethod
    def try_to_start(self, past: RestartHistory) -> Start | None: ...

    @abstractmethod
    def _awaited(self) -> str: ...

    def _peer_outcomes(self) -> list[Outcome]:
        deadline = time.monotonic() + _SECONDS_TO_WIND_DOWN
        while time.monotonic() < deadline and not all(
            peer.down or "outcome" in peer.received for peer in self._peers.values()
        ):
            self.is_ending()
            time.sleep(POLL_SECONDS)
        return [
            Outcome(**peer.received["outcome"])
            if "outcome" in peer.received
            else Outcome(Ending.CRASHED, cause=f"node {node} {peer.down or 'does not respond'}.")
            for node, peer in self._peers.items()
        ]

    def _disconnect(self) -> None:
        for peer in self._peers.values():
            peer.poll()  # closing with unread heartbeats would reset the connection, and lose the last message
            peer.close()
        self._peers, self._announced = {}, set()


class RendezvousServer(Rendezvous):
    """Node 0's side."""

    def __init__(self, cluster: Cluster, *, peer_timeout: float, join_timeout: float) -> None:
        super().__init__(cluster, peer_timeout=peer_timeout, join_timeout=join_timeout)
        self._address = own_address(cluster.address) if cluster.nodes > 1 else LOOPBACK
        self._server = listener(self._address, cluster.port) if cluster.nodes > 1 else None
        self._arrivals: list[Connection] = []

    def is_ending(self) -> bool:
        for node in self._waiting().keys() & self._peers.keys():
            self._peers[node].close("has restarted")
        return super().is_ending()

    def close(self) -> None:
        super().close()
        for opened in (self._server, *self._arrivals):
            if opened:
                opened.close()

    def settle(self, own: Outcome) -> Outcome:
        outcome = root_cause([own, *self._peer_outcomes()])
        self.announce(outcome=asdict(outcome))
        self._disconnect()
        return outcome

    def try_to_start(self, past: RestartHistory) -> Start | None:
        waiting = self._waiting()
        if len(waiting) < self.cluster.nodes - 1:
            return None
        self._peers, self._arrivals = waiting, []
        pasts = [past, *(RestartHistory(**peer.received["past"]) for peer in waiting.values())]
        # Some nodes may be on this machine. Their loopback interface would be useless to the rest.
        interface = next((name for peer in waiting.values() if (name := peer.interface()) != "lo"), "lo")
        addresses = {peer.own_address() for peer in waiting.values()} or {LOOPBACK}
        if self._server and not self._address and len(addresses) == 1:  # now it is known which interface they use
            self._server.close()
            self._server = listener(address := min(addresses), self.cluster.port)
            self._address = address
        remote = {address for address in addresses if not _is_loopback(address)} or {min(addresses)}
        past = max(pasts, key=lambda past: (past.restarts, bool(past.cause)))
        start = Start(free_port(), interface, past, min(remote) if len(remote) == 1 else "")
        self.announce(start=asdict(start))
        return start

    def _awaited(self) -> str:
        missing = sorted(set(range(1, self.cluster.nodes)) - self._waiting().keys())
        return f"node {', '.join(map(str, missing))} of {self.cluster.nodes} to connect to port {self.cluster.port}"

    def _waiting(self) -> dict[int, Connection]:
        """The nodes that are waiting. If two connections claim one node rank, the later one is the live one."""
        with suppress(OSError):
            while self._server:
                self._arrivals.append(Connection(self._server.accept()[0], self._peer_timeout))
        for peer in self._arrivals:
            peer.poll()
            if peer.received.get("nodes", self.cluster.nodes) != self.cluster.nodes:
                peer.send(refused=self.cluster.nodes)
        self._arrivals = [peer for peer in self._arrivals if not peer.down]
        fitting = [peer for peer in self._arrivals if peer.received.get("nodes") == self.cluster.nodes]
        return {
            peer.received["node"]: peer for peer in fitting if peer.received.get("node") in range(1, self.cluster.nodes)
        }


class RendezvousClient(Rendezvous):
    def settle(self, own: Outcome) -> Outcome:
        self.announce(outcome=asdict(own))
        outcome = root_cause([*self._peer_outcomes(), own])
        self._disconnect()
        return outcome

    def try_to_start(self, past: RestartHistory) -> Start | None:
        cluster = self.cluster
        if not self._peers or self._peers[0].down:
            try:
                self._peers = {
                    0: Connection(socket.create_connection((cluster.address, cluster.port), 2), self._peer_timeout)
                }
            except OSError:  # node 0's host name may not even resolve yet
                time.sleep(0.5)
                return None
            self._peers[0].send(node=cluster.node, nodes=cluster.nodes, past=asdict(past))
        self.is_ending()
        received = self._peers[0].received
        if "refused" in received:
            cause = f"node 0 is in a job of {received['refused']} nodes, but this node expects {cluster.nodes}."
            raise InputError(cause, "set the same node count on every node, and give each job its own port.")
        if not (start := received.get("start")):
            return None
        own = self._peers[0].interface()
        past = RestartHistory(**start["past"])
        # From another machine, node 0's own address may lie behind a NAT.
        return Start(**start | {"past": past}) if own == "lo" else Start(start["port"], own, past)

    def _awaited(self) -> str:
        is_connected = self._peers and not self._peers[0].down
        return "the other nodes" if is_connected else f"node 0 at {self.cluster.address}:{self.cluster.port}"


def own_address(host: str) -> str:
    """Node 0's address for `host`. Empty, for every interface, while it is not known which one the others will use."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, found in sorted(socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)):
            # Debian gives a machine's own name a loopback address, which the other machines do not share.
            if not _is_loopback(address := str(found[0])) or host in (address, "localhost"):
                with suppress(OSError), socket.socket(family, kind) as probe:
                    probe.bind(found)
                    return address
    return ""


def listener(address: str, port: int) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
        server = socket.create_server((address, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        fix = "set MASTER_PORT to a free port."
        raise InputError(f"cannot listen on port {port}: {error.strerror}.", fix) from None
    server.setblocking(False)
    return server


def free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return unused.getsockname()[1]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
