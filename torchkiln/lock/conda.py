"""Resolving Python itself."""

from torchkiln.clients import conda
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError
from torchkiln.lock.attempts import first_answer
from torchkiln.lock.entries import CondaPackage
from torchkiln.lock.file import Lock
from torchkiln.lock.requests import CondaRequest
from torchkiln.matrix.mirrors import Mirrors


def resolve_conda(request: CondaRequest, mirrors: Mirrors, store: Store) -> Lock[CondaPackage]:
    wanted = ", ".join(request.specs)
    try:
        records = first_answer(
            mirrors.addresses("conda"), lambda address: conda.solve(request.specs, request.platform, address, store)
        )
    except ClientFailure as failure:
        raise BuilderError(
            f"cannot resolve {wanted} for {request.platform} from conda-forge:\n{failure.tail()}",
            "check the cell's `python` and the network, or use --mirror.",
        ) from None
    entries = []
    for record in records:
        if record.sha256 is None:
            raise BuilderError(f"the channel gives no SHA-256 for {record.file_name}.", "use another --mirror.")
        path = f"{record.subdir}/{record.file_name}"
        entries.append(
            CondaPackage(record.name.normalized, str(record.version), path, record.size or 0, record.sha256.hex())
        )
    return Lock(request.inputs, tuple(entries))
