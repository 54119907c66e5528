"""What the core asks of whoever drives it. Merge and Apply must be carried out in order."""

from dataclasses import dataclass

from skerry.protocol.messages import Message, Parts
from skerry.protocol.state import Entry, Id, Key, State
from skerry.protocol.status import Event


@dataclass(frozen=True, slots=True)
class Send:
    to: Id
    message: Message


@dataclass(frozen=True, slots=True)
class Split:
    """Cut this island's update into one share for each owner, and answer with `Node.split`."""

    round: int
    owners_since: Key
    owners: int


@dataclass(frozen=True, slots=True)
class Merge:
    """Merge the shares, in the order of the round's work. Answer with `Node.merged` or `Node.unusable`."""

    before: State
    entry: Entry
    slot: int
    shares: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Apply:
    """The entry has committed. Answer with `Node.applied`."""

    before: State
    after: State
    entry: Entry
    parts: Parts
    events: list[Event]


@dataclass(frozen=True, slots=True)
class Learn:
    """Fetch this peer's state and weights, in place of any fetch under way. Answer with `Node.learnt`."""

    donor: Id


@dataclass(frozen=True, slots=True)
class Founded:
    state: State


@dataclass(frozen=True, slots=True)
class Called:
    round: int


@dataclass(frozen=True, slots=True)
class Refused:
    """This island may not take part."""

    reason: str


Action = Send | Split | Merge | Apply | Learn | Founded | Called | Refused
