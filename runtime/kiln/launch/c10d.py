"""Takes part in one round of torchrun's c10d rendezvous, in a process of its own because it needs torch and blocks.

Its arguments are a socket to the supervisor, and a JSON object of the rendezvous' parameters.
"""

import json
import os
import select
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from kiln.errors import KilnError
from kiln.launch.connection import Connection
from kiln.launch.processes import die_with_parent
from kiln.launch.rendezvous import own_address
from kiln.launch.torchrun import open_store

_HOST = "kiln/host"
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_TO_ANSWER = 0.3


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
