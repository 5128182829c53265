"""What the programs in this folder learn, and how they report it. Those called train_* know nothing of Tutti."""

import os

import torch

STEPS = 6
BATCH = 8  # on each rank


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 64))


def dataset():
    """It lasts two ranks for STEPS."""
    inputs = torch.randn(2 * BATCH * STEPS, 64, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs.flip(1))


def loss_of(model, batch):
    inputs, targets = batch
    return torch.nn.functional.mse_loss(model(inputs), targets)


def report(loss, model):
    gradient_bytes = sum(
        getattr(weights, "ds_numel", weights.numel()) * weights.itemsize for weights in model.parameters()
    )
    os.write(1, f"loss {float(loss)} with {gradient_bytes} bytes of gradients\n".encode())
