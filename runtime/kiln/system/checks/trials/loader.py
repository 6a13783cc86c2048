"""Batches from worker processes, through shared memory, to the device."""

import torch
from torch.utils.data import DataLoader, TensorDataset

WORKERS = 2


def run(device: str) -> int:
    images = torch.randint(256, (128, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(images), batch_size=16, num_workers=WORKERS, pin_memory=device != "cpu")
    delivered = torch.cat([batch.to(device, non_blocking=True) for (batch,) in loader])
    if not torch.equal(delivered.cpu(), images):
        raise RuntimeError("the batches differ from the dataset")
    return WORKERS
