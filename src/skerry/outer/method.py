"""The settings that decide how updates are compressed and merged."""

import functools
import math
from dataclasses import dataclass

from skerry.errors import SetupError
from skerry.link.specs import UNCOMPRESSED
from skerry.protocol.schedule import starting
from skerry.protocol.state import UNFITTED, Schedule

DEFAULT_EVERY = 112
"""For a run that chose its method, and not this."""
CHOSEN = {"bits": 3.0, "lr": 1.2, "momentum": 0.6}
"""What a method that sets some of its fields gets for these."""
_GAIN = 1.8
"""The outer rate over one minus the momentum: how far a steady update moves the weights."""


@dataclass(frozen=True)
class Method:
    """How islands compress and merge their updates. All islands of a run must use equal ones.

    `Method()` leaves the choice to Skerry. Any value that is given is used.
    """

    bits: float | None = None
    """About how many bits a value takes on the wire: from 1.5 to 8, or 32 for no compression."""
    flatten: bool = True
    """Use the flattened outer rule. If false, plain Nesterov momentum."""
    lr: float | None = None
    """The outer learning rate."""
    momentum: float | None = None
    """The outer Nesterov momentum."""
    fragments: int = 4
    """The model is sent in at most this many parts, in turn."""
    overlap: bool = True
    """Train on while a round is in flight. If false, `step()` waits for each round."""
    gradients: bool | None = None
    """Whether `average_gradients()` always exchanges them, or never. By default it does where that pays."""

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise SetupError(f"Method's {name} is {getattr(self, name)!r}, but it must be {expected}.")

        for name, fits, expected in (
            ("bits", lambda n: 1.5 <= n <= 8 or n == UNCOMPRESSED, "from 1.5 to 8, or 32 for no compression"),
            ("lr", lambda n: n > 0, "above 0"),
            ("momentum", lambda n: 0 <= n < 1, "of at least 0 and below 1"),
        ):
            if (value := getattr(self, name)) is not None:
                require(name, _is_number(value) and fits(value), f"a number {expected}")
                # Equal settings must also encode and print alike, whether written as 4 or as 4.0.
                object.__setattr__(self, name, float(value))
        require("fragments", type(self.fragments) is int and self.fragments >= 1, "a whole number from 1 up")
        require("flatten", type(self.flatten) is bool, "True or False")
        require("overlap", type(self.overlap) is bool, "True or False")
        require("gradients", type(self.gradients) in (bool, type(None)), "True, False or None")
        require("overlap", self.overlap or not self.gradients, "True where gradients are exchanged")

    @classmethod
    def classic(cls, lr: float = 0.7, momentum: float = 0.9) -> "Method":
        """DiLoCo as first published: whole, uncompressed updates and Nesterov momentum."""
        return cls(bits=UNCOMPRESSED, flatten=False, lr=lr, momentum=momentum, fragments=1, overlap=False)

    @classmethod
    def exact(cls) -> "Method":
        """DDP's result: `average_gradients()` waits for every island's gradients, uncompressed."""
        return cls(gradients=True)


@dataclass(frozen=True)
class Settings:
    """What a round goes by: the run's choices, and Skerry's for the rest."""

    every: int
    bits: float
    lr: float
    momentum: float
    flatten: bool = True
    overlap: bool = True


def are_defaults(every: int | None, method: Method | None) -> bool:
    """Whether a run leaves its rounds to Skerry."""
    return every is None and method in (None, Method(), Method(gradients=False))


@functools.lru_cache(16)
def settle(every: int | None, method: Method, islands: int = 2, schedule: Schedule = UNFITTED) -> Settings:
    """Shorter rounds take smaller outer steps, with more momentum."""
    if not are_defaults(None, method):
        rest = {"bits": UNCOMPRESSED, "lr": 1.0, "momentum": 0.0} if method.gradients else CHOSEN
        numbers = {name: rest[name] if (own := getattr(method, name)) is None else own for name in rest}
        flatten = method.flatten and not method.gradients
        return Settings(every or DEFAULT_EVERY, flatten=flatten, overlap=method.overlap, **numbers)
    bits = CHOSEN["bits"]
    if every is None:
        schedule = schedule if schedule.every else starting(islands)
        every, bits = schedule.every, schedule.bits
    share = min(1.0, (every / 700) ** (1 / 3))
    return Settings(every, bits, share * _GAIN, 1 - share)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
