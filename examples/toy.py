"""The task that the examples share, so that each shows only its loop: learn a random teacher's labels."""

import hashlib

import torch
from torch import nn
from torch.utils.data import TensorDataset


def build_model():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10))


def build_data():
    """Training and held-out sets, the same on every machine."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(9000, 32, generator=generator)
    labels = (inputs @ torch.randn(32, 10, generator=generator)).argmax(1)
    return TensorDataset(inputs[:8000], labels[:8000]), TensorDataset(inputs[8000:], labels[8000:])


@torch.no_grad()
def show_result(model, held_out, world):
    """Prints the accuracy and a hash of the weights, which all islands agree on. Call it on every rank."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        digest.update(whole.cpu().numpy().tobytes())
    inputs, labels = (tensor.to(world.device) for tensor in held_out.tensors)
    accuracy = (model(inputs).argmax(1) == labels).float().mean()
    if world.rank == 0:
        print(f"island {world.island}: accuracy {accuracy:.3f}, weights {digest.hexdigest()[:12]}")
