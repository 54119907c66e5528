"""Step times under DDP and under Skerry, from arithmetic alone, and which hosts should share an island."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from skerry.outer.method import Method, settle

TOLERATED_SLOWDOWN = 1.2
"""Up to here DDP is worth its wait: it is simpler, and averages every gradient exactly."""

_PAYLOAD = 0.94  # The share of a link that is left after headers and acknowledgements.
_BUCKET_BYTES = 25 << 20  # DDP's default.
_BACKWARD = 2 / 3  # The share of a step during which gradients become ready.
_ROUND_SECONDS_PER_PARAMETER = 12e-9  # What step() was measured to spend on a round, on one CPU core.
# Bytes for each trained parameter, and whatever the model. `benchmarks.large_model` measures them.
_RANKS_BYTES, _RANK_FIXED = 7.2, 80e6
_LINK_BYTES, _LINK_FIXED = 1.25, 40e6


@dataclass(frozen=True)
class Workload:
    parameters: float
    step_seconds: float
    """On one host, with no network."""
    gradient_bits: int = 32
    every: int | None = None
    method: Method = Method()  # noqa: RUF009 (frozen)

    def among(self, islands: int) -> tuple[int, Method]:
        """`every` and the method, as DiLoCo settles them for that many islands under AdamW."""
        return settle(self.every, self.method, islands)


@dataclass(frozen=True)
class Wire:
    """A link, by its slower direction."""

    bits_per_second: float
    rtt_seconds: float

    def seconds(self, size: float) -> float:
        return size * 8 / (self.bits_per_second * _PAYLOAD)


Wires = Mapping[frozenset[str], Wire]


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    bytes_per_step: float
    """Sent by the busiest host."""
    steps_per_round: int = 1


@dataclass(frozen=True)
class Memory:
    """What Skerry adds on the island with the fewest ranks."""

    ranks: int
    rank_bytes: float
    """On each rank's GPU, or its host if that is offloaded."""
    link_bytes: float
    """On the island's first host."""


def predict_memory(job: Workload, ranks: int) -> Memory:
    rank, link = _RANKS_BYTES * job.parameters / ranks, _LINK_BYTES * job.parameters
    return Memory(ranks, rank + _RANK_FIXED, link + _LINK_FIXED)


def slowest(wires: Sequence[Wire]) -> Wire:
    return Wire(min(wire.bits_per_second for wire in wires), max(wire.rtt_seconds for wire in wires))


def predict_ddp(job: Workload, hosts: int, wire: Wire) -> Prediction:
    """A ring all-reduce of each bucket of gradients, which starts as soon as that bucket is ready."""
    size = job.parameters * job.gradient_bits / 8
    sent, buckets = size * 2 * (hosts - 1) / hosts, math.ceil(size / _BUCKET_BYTES)
    exchange = wire.seconds(sent) + buckets * (hosts - 1) * wire.rtt_seconds
    first_ready = job.step_seconds * (1 - _BACKWARD + _BACKWARD / buckets)
    return Prediction(max(first_ready + exchange, job.step_seconds + exchange / buckets), sent)


def predict_skerry(job: Workload, islands: int, wire: Wire, step_seconds: float) -> Prediction:
    """With one open port, so that island 0 receives an update from each other island and then answers each.

    Training goes on meanwhile. A link that is too slow for that lengthens the round, not the step.
    """
    every, method = job.among(islands)
    sent = (islands - 1) * job.parameters * method.bits / 8
    exchange = 2 * wire.seconds(sent) + 3 * method.fragments * wire.rtt_seconds
    steps = max(every, math.ceil(exchange / step_seconds))
    return Prediction(
        step_seconds + job.parameters * _ROUND_SECONDS_PER_PARAMETER / steps, sent / steps, steps
    )


def island_step(job: Workload, hosts: Sequence[str], wires: Wires) -> float:
    """Infinite if two of the hosts have no known link."""
    pairs = [frozenset(pair) for pair in combinations(hosts, 2)]
    if not all(pair in wires for pair in pairs):
        return math.inf
    if not pairs:
        return job.step_seconds
    return predict_ddp(job, len(hosts), slowest([wires[pair] for pair in pairs])).step_seconds


def form_islands(job: Workload, hosts: Sequence[str], wires: Wires) -> list[list[str]]:
    """Joins hosts along their fastest links first, for as long as DDP among them stays worth its wait."""
    limit = job.step_seconds * TOLERATED_SLOWDOWN
    island_of: dict[str, tuple[str, ...]] = {host: (host,) for host in hosts}
    refused: set[frozenset[tuple[str, ...]]] = set()
    for first, second in sorted(wires, key=lambda pair: -wires[pair].bits_per_second):
        one, other = island_of[first], island_of[second]
        if one == other or frozenset((one, other)) in refused:
            continue
        if island_step(job, one + other, wires) <= limit:
            island_of.update(dict.fromkeys(one + other, one + other))
        else:
            refused.add(frozenset((one, other)))
    return [sorted(island, key=hosts.index) for island in dict.fromkeys(island_of.values())]


def wire_between(islands: Sequence[Sequence[str]], wires: Wires) -> Wire | None:
    """The slowest known link from island 0 to another island, or None if one of them has no known link."""
    worst = []
    for island in islands[1:]:
        known = [wires[pair] for pair in map(frozenset, product(islands[0], island)) if pair in wires]
        if not known:
            return None
        worst.append(slowest(known))
    return slowest(worst)
