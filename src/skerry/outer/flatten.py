"""Evens out the singular values of an update, so that weak directions are learned as fast as strong ones."""

import torch
from torch import Tensor

from skerry.tensors.boxes import BAND

_CHUNK = 8192


def flatten_(update: Tensor, scale: float = 1.0, keep: float = 0.0, *, limit: float) -> None:
    """Replaces a contiguous tensor with `scale * flattened + keep * update`.

    It is flattened as a matrix of its first dimension by the rest, in bands so that the cost is linear.
    That keeps the norm, rows and columns of zeros, and all of a vector. No direction grows more than `limit`
    times, so that a low-rank update is not traded for noise.
    """
    if update.dim() < 2 or not update.numel() or not scale:
        update.mul_(scale + keep)
        return
    matrix = update.view(len(update), -1)
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    for band in wide.tensor_split(-(-len(wide) // BAND)):
        spectrum = _spectrum(band)
        if spectrum is None:
            band.mul_(scale + keep)
            continue
        energies, directions = spectrum
        mixer = (directions * (scale * _gains(energies, limit) + keep)) @ directions.T
        for part in band.split(_CHUNK, dim=1):
            part.copy_(mixer @ part)


def _spectrum(band: Tensor) -> tuple[Tensor, Tensor] | None:
    """The squared singular values as rising shares of their sum, and the left singular vectors."""
    gram = band @ band.T
    total = gram.trace()
    if not 1e-30 < total < 1e30:  # Zero, not finite, or beyond what fp32 can square.
        return None
    try:
        energies, directions = torch.linalg.eigh(gram / total)
    except RuntimeError:  # LAPACK can fail to converge. The update is sound as it is.
        return None
    return energies.clamp(min=1e-12), directions


def _gains(energies: Tensor, limit: float) -> Tensor:
    """Factors that bring singular values to one level, or as near as `limit` allows.

    `energies` are their squares, in rising order. Each candidate level supposes that the values below some
    place take the largest gain and that the others share the remaining energy. The highest is the true one.
    """
    below = energies.cumsum(0) - energies
    levels = (energies.sum() - limit**2 * below) / torch.arange(len(energies), 0, -1, device=energies.device)
    return (levels.max() / energies).sqrt().clamp(max=limit)
