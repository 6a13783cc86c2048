"""An elastic job: torchrun's c10d rendezvous picks each attempt's nodes. Run as a module, it takes part in one round.

Its arguments are a socket to the supervisor, and a JSON object of the rendezvous' parameters.
"""

import json
import math
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

from kiln.errors import InputError, KilnError
from kiln.launch.platforms import Cluster, Elastic
from kiln.launch.processes import child_variables, die_with_parent
from kiln.launch.rank import Outcome
from kiln.launch.rendezvous import (
    Connection,
    Rendezvous,
    RendezvousClient,
    RendezvousServer,
    RestartHistory,
    Start,
    free_port,
    listener,
    own_address,
)
from kiln.launch.torchrun import open_store

_SECONDS_TO_TELL = 4
_SECONDS_TO_CONNECT = 30
"""A node that was picked and has not connected by then is lost."""

_HOST = "kiln/host"
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_TO_ANSWER = 0.3


class _Round:
    """This node's part in one round. Node 0 hosts a new store for each, so that no lost node has to expire first."""

    def __init__(self, cluster: Cluster, elastic: Elastic) -> None:
        parameters = dict(elastic.options) | {
            "address": cluster.address,
            "port": cluster.port,
            "own_port": None if cluster.node else free_port(),
            "is_host": not cluster.node,
            "run_id": elastic.id,
            "min_nodes": elastic.min_nodes,
            "max_nodes": cluster.nodes,
            # Only a name here. Containers may share both their host name and their process ids.
            "local_addr": f"{socket.gethostname()}-{secrets.token_hex(4)}",
        }
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kiln.launch.elastic", str(theirs.fileno()), json.dumps(parameters)],
                env=os.environ | child_variables() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # torch logs each lost connection with a C++ stack trace
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(ours, math.inf, heartbeats=False)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


def tell_waiting_nodes(cluster: Cluster, outcome: Outcome, seconds: float = _SECONDS_TO_TELL) -> None:
    """Node 0 answers at the endpoint in place of the store, or a spare node would wait for the next round."""
    deadline = time.monotonic() + seconds
    with suppress(KilnError, OSError), listener(own_address(cluster.address), cluster.port) as server:
        while select.select([server], [], [], max(0, deadline - time.monotonic()))[0] and time.monotonic() < deadline:
            with suppress(OSError), server.accept()[0] as peer:
                peer.sendall(json.dumps(asdict(outcome)).encode() + b"\n")


class ElasticRendezvous(Rendezvous):
    def __init__(self, cluster: Cluster, elastic: Elastic, *, peer_timeout: float, join_timeout: float) -> None:
        super().__init__(cluster, peer_timeout=peer_timeout, join_timeout=join_timeout)
        self._largest, self._elastic = cluster, elastic
        self._round: _Round | None = None
        self._members: Rendezvous | None = None
        self._deadline = math.inf

    def is_ending(self) -> bool:
        return bool(self._members and self._members.is_ending())

    def announce(self, **news: object) -> None:
        if self._members:
            self._members.announce(**news)

    def heard(self, key: str) -> Any:
        if key == "resize" and self._round and self.cluster.nodes < self._largest.nodes:
            self._round.connection.poll()
            if "waiting" in self._round.connection.received:
                return "a node has joined."
        return self._members.heard(key) if self._members else None

    def settle(self, own: Outcome) -> Outcome:
        outcome = self._members.settle(own) if self._members else own
        self.has_finished_node = bool(self._members and self._members.has_finished_node)
        self.close()
        return outcome

    def close(self) -> None:
        for part in (self._members, self._round):
            if part:
                part.close()
        self._round, self._members, self._deadline = None, None, math.inf

    def try_to_start(self, past: RestartHistory) -> Start | None:
        self._round = self._round or _Round(self._largest, self._elastic)
        connection = self._round.connection
        connection.poll()
        if ended := connection.received.get("ended"):
            self.ended = Outcome(**ended)
        if reason := connection.received.get("invalid"):
            raise InputError(f"torchrun refuses PET_RDZV_CONF: {reason}", "correct the job's rdzvConf, or remove it.")
        if reason := connection.received.get("failed"):
            cause = f"cannot host the rendezvous at {self._largest.address}:{self._largest.port}: {reason}"
            raise KilnError(cause, "give PET_RDZV_ENDPOINT a free port, and a name that resolves on every node.")
        if not self._members and (members := connection.received.get("members")):
            self.cluster, self._deadline = replace(self._largest, **members), time.monotonic() + _SECONDS_TO_CONNECT
            side = RendezvousClient if self.cluster.node else RendezvousServer
            self._members = side(self.cluster, peer_timeout=self._peer_timeout, join_timeout=self._join_timeout)
        if self._members and (start := self._members.try_to_start(past)):
            return start
        if connection.down or time.monotonic() > self._deadline:
            self.close()
        return None

    def _awaited(self) -> str:
        job, least = self._largest, self._elastic.min_nodes
        count = f"{least} to {job.nodes}" if least < job.nodes else least
        return f"{count} nodes to join the rendezvous at {job.address}:{job.port}"


def _take_part(supervisor: Connection, *, address: str, port: int, own_port: int | None, **parameters: Any) -> None:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    if own_port is None:
        # The store's own retries back off for so long that this node would miss the last call.
        with socket.create_connection((address, port), 2) as probe:
            if select.select([probe], [], [], _SECONDS_TO_ANSWER)[0]:  # a store never speaks first
                with suppress(ValueError), probe.makefile("rb") as answer:
                    return supervisor.send(ended=json.loads(answer.readline()))
    _store = open_store(bound, port) if own_port and (bound := own_address(address)) else None
    address = bound if _store else address
    endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    handler = registry.get_rendezvous_handler(RendezvousParameters("c10d", endpoint, **parameters))
    found: Any = handler.next_rendezvous()
    store, rank, nodes = found if isinstance(found, tuple) else (found.store, found.rank, found.world_size)
    store.set_timeout(timedelta(seconds=30))
    if own_port:
        store.set(_HOST, json.dumps([rank, own_port]))
    host_rank, host_port = json.loads(store.get(_HOST))
    # torch orders the nodes by name, but rank 0 must be on the node that keeps the run folder.
    supervisor.send(members={"nodes": nodes, "node": 0 if own_port else rank + (rank < host_rank), "port": host_port})
    with suppress(Exception):  # the store ends with node 0's attempt
        while True:
            if own_port and handler.num_nodes_waiting():
                supervisor.send(waiting=True)
            time.sleep(1)


def main() -> None:
    die_with_parent()
    supervisor, parameters = Connection(socket.socket(fileno=int(sys.argv[1])), float("inf")), json.loads(sys.argv[2])
    while True:
        try:
            return _take_part(supervisor, **parameters)
        except (ValueError, TypeError) as error:
            return supervisor.send(invalid=str(error))
        except KilnError as error:
            return supervisor.send(failed=error.cause)
        except Exception as error:  # the store is not up yet or has ended, or too few nodes have come
            if parameters["own_port"]:
                reason = str(error.__cause__ or error).strip().partition("\n")[0]
                return supervisor.send(failed=reason) if error.__cause__ else None
            time.sleep(_SECONDS_BETWEEN_TRIES)


if __name__ == "__main__":
    main()
    os._exit(0)
