"""Evens out the singular values of an update."""

import torch
from torch import Tensor


def flatten(update: Tensor) -> Tensor:
    if update.dim() < 2 or not update.any():
        return update
    matrix = update.reshape(len(update), -1)
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.abs().max()
    energies, directions = torch.linalg.eigh(wide @ wide.T)
    gains = (energies.clamp(min=0) / energies.mean()).rsqrt().clamp(0.3, 2)
    mixer = (directions * gains) @ directions.T
    return (matrix @ mixer if tall else mixer @ matrix).view(update.shape)
