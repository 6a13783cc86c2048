"""Stands for a user's script, on a torch that is too old for the built-in tasks."""

import sys

import torch
import torchvision

torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=2)
images, labels = torch.rand(8, 3, 32, 32), torch.arange(8) % 2
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
losses = []
for _ in range(3):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    losses.append(loss.detach().numpy())
if not losses[-1] < losses[0]:
    sys.exit(f"the loss did not fall: {losses}")
