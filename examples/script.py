"""A plain PyTorch script, run unchanged after the start check: `train examples/script.py --steps 100`."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
steps = parser.parse_args().steps

device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
model = nn.Linear(64, 10, device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(steps):
    nn.functional.cross_entropy(model(pixels), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"training accuracy {(model(pixels).argmax(1) == labels).float().mean():.3f}")
