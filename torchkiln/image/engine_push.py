"""`docker push`, for a registry that asks for a client certificate: the engine holds it, and crane cannot send one."""

import re

import docker
import requests

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.image.assembly import Assembly
from torchkiln.image.loading import load


class EnginePushError(Exception):
    pass


def wants_client_certificate(detail: str) -> bool:
    """nginx finishes the handshake first, and answers with the last of these."""
    return bool(re.search(r"tls: (bad certificate|certificate required)|No required SSL certificate", detail))


def push_with_engine(image: Assembly, reference: str, store: Store) -> str:
    """Returns the digest. It differs from the recorded one, since the engine compresses the layers itself."""
    client, before = daemon.connect(), daemon.inspect(reference)
    repository, _, tag = reference.rpartition(":")
    if image.files:
        load(image, reference, store)
    else:
        client.tag(image.parent, repository, tag, force=True)
    try:
        with progress.task(f"push {reference}"):
            events = list(client.push(repository, tag, stream=True, decode=True))
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise EnginePushError(getattr(error, "explanation", None) or str(error)) from None
    except KeyError as error:  # Podman's error response lacks the key that the SDK reads
        raise EnginePushError(getattr(error.__context__, "response", requests.Response()).text.strip()) from None
    finally:
        if before and daemon.inspect(before["Id"]):
            client.tag(before["Id"], repository, tag, force=True)
        else:
            daemon.remove(reference)
    for event in events:
        if "error" in event:
            raise EnginePushError(event["error"])
        if found := re.search(r"digest: (sha256:\w+)", event.get("status", "")):
            return found[1]
    raise EnginePushError("the registry did not confirm it")
