"""A digit classifier that shares nothing with the library and sees real images only."""

import numpy as np
import torch
from torch import nn


def scaled(images):
    pixels = torch.tensor(np.asarray(images), dtype=torch.float32)[:, None]
    return pixels / pixels.amax((2, 3), keepdim=True).clamp(min=1)


def train_judge(images, digits, epochs=10):
    """Gives a function from images to digits."""
    torch.manual_seed(0)

    def level(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    network = nn.Sequential(
        *level(1, 16), *level(16, 48), nn.Flatten(), nn.Dropout(0.3), nn.Linear(48 * 16, 10)
    ).to(memory_format=torch.channels_last)
    x, y = scaled(images), torch.tensor(np.asarray(digits, int))
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(64)]
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimiser.zero_grad()
        moved = x[batch].roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
        nn.functional.cross_entropy(network(moved), y[batch]).backward()
        optimiser.step()
        schedule.step()
    network.eval()
    return lambda images: network(scaled(images)).argmax(1).numpy()
