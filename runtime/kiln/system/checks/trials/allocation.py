"""One allocation under given options of torch's allocator."""

import os


def run(device: str, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    import torch  # after the update, since torch reads some options at import

    torch.ones(2**20, device=device).sum().item()
