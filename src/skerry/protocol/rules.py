"""What a node goes by: the run's settings, and how long it waits for what."""

from dataclasses import dataclass, fields

from skerry.errors import SetupError

BEAT = 1.5
"""Seconds between signs of life on a connection."""
NEEDED_FACTOR = 16
"""Times `history_bytes`, while a peer still needs that history, such as a joiner that fetches the weights."""


@dataclass(frozen=True)
class Timeouts:
    start: float = 600.0
    """Seconds to wait for the run's address and for the other islands, at the start."""
    silence: float = 8.0
    """Seconds without a byte after which an island counts as gone. It rejoins if it comes back."""
    idle: float = 900.0
    """Seconds after which the run stops waiting for an island that is connected but takes no step."""
    alone_rounds: float = 20
    """With no round committing, an island trains on for this many times `every` steps, and then waits."""
    alone: float = 30.0
    """It trains on for at least this many seconds, however short its rounds are."""
    stalled: float = 86400.0
    """Seconds of waiting with no progress in the run, after which the island raises LinkError."""
    stop: float = 120.0
    """Seconds from SIGTERM or an eviction until the island is gone, whatever it has handed in by then."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 2 * BEAT if field.name in ("silence", "idle") else 0
            if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
                raise SetupError(f"Timeouts.{field.name} is {value!r}. Give a number, {least} or more.")


@dataclass(frozen=True)
class Rules:
    fragments: int = 1
    every: int = 1
    adapts: bool = False
    """The schedule is to be fitted."""
    may_lead: bool = False
    """One island may lead while the run is young: see `shares.Lead`."""
    founds: int | None = None
    """On the node that may start the run: how many islands it waits for."""
    lockstep: bool = False
    """Rounds wait for every island to reach the round's end by itself."""
    history_bytes: int = 4 << 20
    timeouts: Timeouts = Timeouts()
