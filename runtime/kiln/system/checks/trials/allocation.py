"""One allocation under given options of torch's allocator."""

import os


def run(device: str, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    import torch  # only now, since it reads some options as it is imported

    torch.ones(2**20, device=device).sum().item()
