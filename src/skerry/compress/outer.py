"""The outer rule: from the islands' mean update to the step that the shared weights take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skerry.compress import codec
from skerry.compress.flatten import flatten
from skerry.compress.method import UNCOMPRESSED, Method


@dataclass(frozen=True)
class Turn:
    """What the outer rule knows of one round of one fragment."""

    islands: int
    """How many islands contributed."""
    steps: int
    """The run's steps since this fragment's last round."""
    every: int
    last: bool
    """The round is one of those that `finish()` runs."""
    alone: bool
    """The run has one training island."""


def state_dtype(method: Method) -> torch.dtype:
    """The type of the momentum and the residual. Beside quantisation, bf16's rounding is too small to see."""
    return torch.float32 if method.bits == UNCOMPRESSED else torch.bfloat16


def propose(
    mean: Tensor, momentum: Tensor, residual: Tensor | None, method: Method, turn: Turn
) -> tuple[bytes, Tensor | None]:
    """The owner's part: the encoded step for one whole tensor, and the residual to keep if it commits.

    `mean` may be overwritten. The other tensors are not, since the round may yet abort.
    """
    step = mean
    if not _is_plain_mean(method, turn):
        step = flatten(mean) if method.flatten else mean
        step.mul_(method.lr * (1 + method.momentum))
        step.add_(momentum.view(step.shape), alpha=method.lr * method.momentum**2)
    if method.bits == UNCOMPRESSED:
        return codec.encode(step, None, method), None
    if residual is not None:
        step.add_(residual.view(step.shape))
    data = codec.encode(step, None, replace(method, bits=8) if turn.alone else method)
    codec.add_into(step, data, -1.0)
    return data, step.to(state_dtype(method)).contiguous()


def commit(shared: Tensor, momentum: Tensor, step: bytes, method: Method, turn: Turn) -> None:
    """Every island's part: advances the shared weights and the momentum from the step's bytes alone.

    With Nesterov momentum, step / lr = (1 + mu) * new - mu * old. So an island can become an owner at any
    time, and no momentum has to be sent.
    """
    codec.add_into(shared, step)
    if _is_plain_mean(method, turn):
        momentum.zero_()
        return
    mu = method.momentum
    new = momentum.float().mul_(mu / (1 + mu))
    codec.add_into(new, step, 1 / (method.lr * (1 + mu)))
    momentum.copy_(new)


def _is_plain_mean(method: Method, turn: Turn) -> bool:
    return turn.alone or (turn.last and method.flatten)
