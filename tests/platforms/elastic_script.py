"""A user's script for torchrun: counts steps in a file, until the file `finish` appears."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
while True:
    state = torch.tensor([1, Path("finish").exists()])
    dist.all_reduce(state)
    if Path("bug").exists():
        os._exit(7)  # with its process group alive, Python may abort on the way out
    if dist.get_rank() == 0:
        with Path("steps").open("a") as steps:
            print(os.environ["NAME"], os.environ["TORCHELASTIC_RUN_ID"], int(state[0]), file=steps)
    if state[1]:
        break
    time.sleep(0.1)
dist.destroy_process_group()
