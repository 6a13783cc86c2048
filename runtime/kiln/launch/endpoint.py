"""Whether this command hosts an elastic job's rendezvous, which makes it node 0."""

import os
import socket
from contextlib import suppress
from functools import cache

_HOSTED = "KILN_HOSTED_ENDPOINT"
"""For a `train` that this command starts, which is the same node."""


def hosts(address: str, port: int) -> bool:
    endpoint = f"{address}:{port}"
    if os.environ.get(_HOSTED) != endpoint and _is_this_machine(address) and _claim(port):
        os.environ[_HOSTED] = endpoint
    return os.environ.get(_HOSTED) == endpoint


def _is_this_machine(address: str) -> bool:
    # A pod knows its own name before the cluster's DNS does.
    if socket.gethostname() in (address, address.partition(".")[0]):
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, found in socket.getaddrinfo(address, 0, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(found)
                return True
    return False


@cache
def _claim(port: int) -> socket.socket | None:
    """Of several commands on one machine, the first wins. The kernel frees an abstract name when its holder exits."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0kiln-rendezvous-{port}")
    except OSError:
        claim.close()
        return None
    return claim
