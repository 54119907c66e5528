"""The settings that decide how updates are compressed and merged."""

import math
from dataclasses import dataclass, replace

from skerry.errors import SetupError
from skerry.link.specs import UNCOMPRESSED
from skerry.protocol.state import NO_SIGNS, Signs

DEFAULT_EVERY = 112
"""For a run that chose its method, and not this."""
_ISLAND_STEPS, _FEWEST_STEPS = 320, 20
"""By default each weight is merged once the islands have taken this many steps between them."""
_BITS, _GAIN = 2.1, 2.7
"""The gain is the outer rate over one minus the momentum: how far a steady update moves the weights."""


@dataclass(frozen=True)
class Method:
    """How islands compress and merge their updates. All islands of a run must use equal ones.

    One that equals `Method()` leaves the choice to Skerry.
    """

    bits: float = 3.0
    """About how many bits a value of an update takes on the wire: from 1.5 to 8, or 32 for no compression."""
    flatten: bool = True
    """Use the flattened outer rule. If false, plain Nesterov momentum."""
    lr: float = 1.2
    """The outer learning rate."""
    momentum: float = 0.6
    """The outer Nesterov momentum."""
    fragments: int = 4
    """The model is sent in this many parts, in turn."""
    overlap: bool = True
    """Train on while a round is in flight. If false, `step()` waits for each round."""

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise SetupError(f"Method's {name} is {getattr(self, name)!r}, but it must be {expected}.")

        require(
            "bits",
            _is_number(self.bits) and (1.5 <= self.bits <= 8 or self.bits == UNCOMPRESSED),
            "a number from 1.5 to 8, or 32 for no compression",
        )
        require("lr", _is_number(self.lr) and self.lr > 0, "a number above 0")
        require("momentum", _is_number(self.momentum) and 0 <= self.momentum < 1, "at least 0 and below 1")
        require("fragments", type(self.fragments) is int and self.fragments >= 1, "a whole number from 1 up")
        require("flatten", type(self.flatten) is bool, "True or False")
        require("overlap", type(self.overlap) is bool, "True or False")
        # Equal settings must also encode and print alike, whether written as 4 or as 4.0.
        for name in ("bits", "lr", "momentum"):
            object.__setattr__(self, name, float(getattr(self, name)))

    @classmethod
    def classic(cls, lr: float = 0.7, momentum: float = 0.9) -> "Method":
        """DiLoCo as first published: whole, uncompressed updates and Nesterov momentum."""
        return cls(bits=UNCOMPRESSED, flatten=False, lr=lr, momentum=momentum, fragments=1, overlap=False)


def are_defaults(every: int | None, method: Method | None) -> bool:
    """Whether a run chose neither."""
    return every is None and method in (None, Method())


def settle(every: int | None, method: Method, islands: int, signs: Signs = NO_SIGNS) -> tuple[int, Method]:
    """`every` and the method, with what the run did not choose fitted to its islands and their updates.

    More islands drift further apart, so they merge more often, in smaller steps with more momentum.
    Updates that are even already, as Muon's are, gain little from flattening: they need shorter rounds
    to make up for it, and would overshoot at the full rate. On unlike data an island forgets what the others
    have taught it, in proportion to the length of a round.
    """
    if method != Method():
        return every or DEFAULT_EVERY, method
    even = signs.even > 0
    if every is None:
        drift = 4 * islands if signs.unlike > 0 else islands
        every = max(_FEWEST_STEPS, _ISLAND_STEPS // max(drift, 4 if even else 2))
        method = Method(bits=_BITS)
    share = min(1.0, (every / 700) ** (1 / 3))
    return every, replace(method, lr=share * _GAIN / (2 if even else 1), momentum=1 - share)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
