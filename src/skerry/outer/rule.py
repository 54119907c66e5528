"""The outer rule: from the islands' mean update to the step that the shared weights take.

Classic DiLoCo applies Nesterov momentum to the mean. The flattened rule, the default, takes a much longer
step, which is what lets long rounds match DDP, and falls back on the plain mean where that is unsafe.
docs/performance.md has the measurements behind the constants.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skerry import codec
from skerry.codec import Code
from skerry.link.specs import UNCOMPRESSED
from skerry.outer.flatten import flatten_
from skerry.outer.method import Settings

_DOUBT, _OVERSHOOT = -0.2, -0.45
"""Cosines of the mean with the momentum. Between them, the full step fades to the plain mean."""
_TUNING, _REMAKING = 0.2, 0.4
"""How far all turns so far would move the weights at this pace, as a share of their size. Between the two,
the plain mean grows into the full step."""
_SHORT, _LONG = 12, 40
"""Rounds so short gain from the full step even so, and rounds so long do not. Adapters never take it."""
_AGREED, _NOISY = 1.05, 1.2
"""An island's update over the mean. Where islands agree, the inner optimizer is at full speed, and a
short round overshoots before the next update can show it."""
_LIMIT = 3.0
"""The most that flattening may lengthen a direction, with two islands."""


@dataclass(frozen=True)
class Turn:
    """What the outer rule knows of one round of one fragment."""

    islands: int
    """How many islands contributed."""
    clock: int
    """The run's steps so far."""
    last: bool
    """The round is one of those that `finish()` runs."""
    alone: bool
    """The run has one training island."""
    averaged: bool = False
    """The tile is itself an average of weights, which momentum would carry past them."""
    plain: bool = False
    """The updates were made with the same gradients, or over an outage."""
    led: bool = False
    """The step is one island's update, as it is. It builds momentum all the same."""


def state_dtype(settings: Settings) -> torch.dtype:
    """The type of the momentum. Beside quantisation, bf16's rounding is too small to see."""
    return torch.float32 if settings.bits == UNCOMPRESSED and settings.momentum else torch.bfloat16


def closing_bits(settings: Settings) -> float:
    """`finish()` encodes more finely, since no training follows to repair errors."""
    return _clamp(5, settings.bits, settings.bits + 2)


def propose(
    mean: Tensor,
    momentum: Tensor,
    settings: Settings,
    turn: Turn,
    typical_norm: float | None = None,
    weights_norm: float = 0.0,
    device: torch.device | None = None,
) -> Code:
    """The owner's part: the encoded step for one tile. Training repairs what its rounding drops.

    `typical_norm` is the root mean square of the norms of the islands' updates, weighted as `mean` is, and
    `weights_norm` is the norm of the shared weights. All lie on the host, and `device` helps to flatten.
    `mean` may be overwritten. The momentum is not, since the round may yet abort.
    """
    step, trust = mean.contiguous(), 0.0
    if turn.led or _is_plain_mean(settings, turn):
        return codec.encode(step, None, _step_bits(settings, turn, trust))
    momentum = momentum.view(step.shape)
    if not (settings.flatten or turn.averaged):
        step.mul_(settings.lr * (1 + settings.momentum)).add_(
            momentum, alpha=settings.lr * settings.momentum**2
        )
    elif not turn.averaged:
        trust = _flattened_step_(step, momentum, settings, turn, typical_norm, weights_norm, device)
    return codec.encode(step, None, _step_bits(settings, turn, trust))


def commit(momentum: Tensor, step: Code, settings: Settings, turn: Turn) -> None:
    """Every island's part: advances the momentum from the step alone.

    With Nesterov momentum, step / lr = (1 + mu) * new - mu * old. So an island can become an owner at any
    time, and no momentum has to be sent.
    """
    if _is_plain_mean(settings, turn):
        momentum.zero_()
        return
    mu = settings.momentum
    codec.add_into(momentum.mul_(mu / (1 + mu)), step, 1 / (settings.lr * (1 + mu)))


def _is_plain_mean(settings: Settings, turn: Turn) -> bool:
    return turn.alone or ((turn.last or turn.plain) and settings.flatten)


def _flattened_step_(
    mean: Tensor,
    momentum: Tensor,
    settings: Settings,
    turn: Turn,
    typical: float | None,
    weights: float,
    device: torch.device | None,
) -> float:
    """Turns the mean into the step, in place. Returns its trust, from 0 for the plain mean to 1."""
    length, drift, cosine = _compare(mean, momentum)
    if not (length > 0 and drift > 0):  # Nothing to go by, as in the first round.
        return 0.0
    typical = typical or length
    # An update that points against the momentum is the islands undoing the last step.
    trust = _ramp(cosine, _OVERSHOOT, _DOUBT)
    trust *= max(_ramp(settings.every, 0, _LONG), _ramp(typical / length, _AGREED, _NOISY))
    # The full step acts like a higher learning rate, and so makes a pretrained model forget.
    if weights:
        remakes = _ramp(turn.clock / settings.every * typical / weights, _TUNING, _REMAKING)
        trust *= max(remakes, (1 - _ramp(settings.every, _SHORT, _LONG)) * math.isfinite(weights))
    # The noise that flattening could amplify falls with the root of the islands.
    limit = max(1.0, _LIMIT * math.sqrt(max(1, turn.islands / 2)))
    rate = trust * _gain(typical, length, turn.islands) * settings.lr
    flatten_(mean, rate * (1 + settings.momentum), keep=1 - trust, limit=limit, device=device)
    # Once the updates have died down, old momentum must not carry the weights on.
    mean.add_(momentum, alpha=trust * settings.lr * min(settings.momentum**2, length / drift))
    return trust


def _gain(typical: float, length: float, islands: int) -> float:
    """Averaging cancels noise, so more islands can afford a longer step: as long as one island's update.

    Islands that agree gain nothing, and independent noise gains the root of their number.
    """
    return _clamp(typical / length, 1, math.sqrt(islands))


def _compare(first: Tensor, second: Tensor) -> tuple[float, float, float]:
    """The two norms, and the cosine. Works in parts, to spare an fp32 copy of a large tensor."""
    sums, size = torch.zeros(3, dtype=torch.float64, device=first.device), codec.part_size(first)
    for a, b in zip(first.view(-1).split(size), second.view(-1).split(size), strict=True):
        b = b.float()
        sums += torch.stack([a @ a, b @ b, a @ b])
    norms = sums[:2].sqrt()
    return float(norms[0]), float(norms[1]), float((sums[2] / norms.prod()).nan_to_num(0))


def _ramp(value: float, low: float, high: float) -> float:
    return _clamp((value - low) / (high - low), 0, 1)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _step_bits(settings: Settings, turn: Turn, trust: float) -> float:
    if settings.bits == UNCOMPRESSED:
        return UNCOMPRESSED
    if turn.alone:
        return 8
    if turn.last:
        return closing_bits(settings)
    # Flattening amplifies the errors in updates but not those in steps, so its steps can be coarser.
    return max(settings.bits - trust, 1.5)
