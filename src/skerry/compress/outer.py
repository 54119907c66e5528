"""The outer rule: from the islands' mean update to the step that the shared weights take."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skerry.compress import codec
from skerry.compress.flatten import flatten_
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


def closing(method: Method) -> Method:
    """The method to encode with in the rounds of `finish()`: finer, as no training follows to repair errors."""
    return replace(method, bits=max(method.bits, 5))


def propose(
    mean: Tensor,
    momentum: Tensor,
    residual: Tensor | None,
    method: Method,
    turn: Turn,
    typical_norm: float | None = None,
) -> tuple[bytes, Tensor | None]:
    """The owner's part: the encoded step for one whole tensor, and the residual to keep if it commits.

    `typical_norm` is the root mean square of the norms of the islands' updates, weighted as `mean` is.
    `mean` may be overwritten. The other tensors are not, since the round may yet abort.
    """
    step = mean.contiguous()
    momentum = momentum.view(step.shape)
    if turn.alone or (turn.last and method.flatten):
        pass
    elif method.flatten:
        _flattened_step(step, momentum.float(), method, turn, typical_norm)
    else:
        step.mul_(method.lr * (1 + method.momentum)).add_(momentum, alpha=method.lr * method.momentum**2)
    if method.bits == UNCOMPRESSED:
        return codec.encode(step, None, method), None
    if residual is not None and not turn.last and FEEDBACK:
        step.add_(residual.view(step.shape), alpha=FEEDBACK)
    data = codec.encode(step, None, replace(method, bits=_step_bits(method, turn)))
    codec.add_into(step, data, -1.0)
    return data, step.to(state_dtype(method))


FEEDBACK = 0.0
C0, C1, FIRST, RAMP, MCAP = 0.2, 0.45, 0.0, 30, 1.0


def _flattened_step(step: Tensor, momentum: Tensor, method: Method, turn: Turn, typical_norm: float | None) -> None:
    length, drift = float(torch.linalg.vector_norm(step)), float(torch.linalg.vector_norm(momentum))
    if not length > 0:
        return
    if drift > 0:
        cosine = float(step.flatten() @ momentum.flatten()) / (length * drift)
        trust = min(max((C1 + cosine) / (C1 - C0), 0.0), 1.0)
    else:
        trust = FIRST
    trust *= min(turn.every / RAMP, 1.0)
    if not trust:
        return
    gain = _restoring_gain(step, typical_norm, turn.islands)
    plain = step * (1 - trust)
    flatten_(step)
    step.mul_(trust * gain * method.lr * (1 + method.momentum)).add_(plain)
    if drift:
        step.add_(momentum, alpha=trust * method.lr * min(method.momentum**2, MCAP * length / drift))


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


def _restoring_gain(mean: Tensor, typical_norm: float | None, islands: int) -> float:
    """The factor that makes the mean as long as one island's update.

    Averaging cancels noise, so more islands can afford a longer step. Islands that agree have no noise to
    cancel, and get no gain. Independent noise would give the square root of their number, which is the limit.
    """
    norm = float(torch.linalg.vector_norm(mean))
    if not typical_norm or not norm > 0:
        return 1.0
    return min(max(typical_norm / norm, 1.0), math.sqrt(islands))


def _step_bits(method: Method, turn: Turn) -> float:
    if turn.alone:
        return 8
    if turn.last:
        return closing(method).bits
    # Flattening amplifies the errors in updates but not those in steps, so steps can be coarser.
    return max(method.bits - 1, 1.5) if method.flatten else method.bits
