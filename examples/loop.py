"""A custom training loop with the plan, the tuned data loader and exact resuming: `python examples/loop.py`."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import kiln

EPOCHS = 10

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

plan = kiln.get_plan(model)
model = kiln.prepare(model, plan)
loader = kiln.loader(digits, plan, batch_size=64)
scaler = kiln.scaler(plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

with kiln.Resumable("runs/loop", model=model, optimizer=optimizer, scaler=scaler, schedule=schedule) as run:
    for epoch in run.epochs(EPOCHS):
        for inputs, targets in run.batches(loader):
            scaler.scale(nn.functional.cross_entropy(model(inputs), targets)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        schedule.step()
        print(f"epoch {epoch + 1} ends after step {run.step}")

inputs, targets = (tensor.to(plan.device.value) for tensor in digits.tensors)
with torch.no_grad():
    print(f"training accuracy {(model.eval()(inputs).argmax(1) == targets).float().mean():.3f}")
