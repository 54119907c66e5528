"""How soon each way of using the hosts reaches a loss, from arithmetic and measured shares.

The loss is taken to fall with the logarithm of the tokens. So n times the tokens a step, at a share s of
DDP's gain, need n to the power of s times fewer steps. That is too hopeful for a batch that is already large.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from statistics import harmonic_mean

from skerry.outer.method import CHOSEN, Method
from skerry.protocol import schedule

TOLERATED_SLOWDOWN = 1.2
"""Up to here DDP is worth its wait: it is simpler, and averages every gradient exactly."""

_PAYLOAD = 0.94  # The share of a link that is left after headers and acknowledgements.
_BUCKET_BYTES = 25 << 20  # DDP's default, after a small first one.
_BACKWARD = 2 / 3  # The share of a step during which gradients become ready.
# Seconds of one CPU core for each trained parameter: in step() and beside it for a turn, and for an exchange.
_ROUND_SECONDS, _MERGE_SECONDS, _EXCHANGE_SECONDS = 12e-9, 30e-9, 10e-9
# Shares of DDP's gain, fitted to the table in docs/performance.md. That of rounds grows with their number.
_GRADIENTS_SHARE, _BEST_SHARE = 1.0, 0.95
_USELESS_TURNS, _ENOUGH_TURNS = 6, 60
# Bytes for each trained parameter, and whatever the model. `benchmarks.large_model` measures them.
_RANKS_BYTES, _RANK_FIXED = 7.2, 80e6
_LINK_BYTES, _LINK_FIXED, _LINK_MOST = 1.25, 40e6, 330e6  # Past that, rounds go to disk.


@dataclass(frozen=True)
class Workload:
    parameters: float
    step_seconds: Mapping[str, float]
    """Of each host by itself."""
    steps: int
    """That one host would take."""
    gradient_bits: int = 32
    every: int | None = None
    bits: float | None = None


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
    seconds_to_loss: float
    """To the loss that one host has after the run's steps."""
    share: float = 1.0
    """Of DDP's gain over one site."""
    bytes_per_step: float = 0.0
    """Sent by the busiest host."""
    steps_per_round: int = 1

    @property
    def bits_per_second(self) -> float:
        return 8 * self.bytes_per_step / self.step_seconds


@dataclass(frozen=True)
class Site:
    hosts: int
    ranks: int
    step_seconds: float

    @property
    def speed(self) -> float:
        return self.hosts / self.step_seconds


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
    return Memory(ranks, rank + _RANK_FIXED, min(link + _LINK_FIXED, _LINK_MOST))


def slowest(wires: Sequence[Wire]) -> Wire:
    return Wire(min(wire.bits_per_second for wire in wires), max(wire.rtt_seconds for wire in wires))


def predict_site(job: Workload, site: Site) -> Prediction:
    return Prediction(site.step_seconds, job.steps / site.speed)


def predict_ddp(job: Workload, hosts: Sequence[str], wire: Wire) -> Prediction:
    """A ring all-reduce of each bucket of gradients, which starts as soon as that bucket is ready."""
    size, count = job.parameters * job.gradient_bits / 8, len(hosts)
    sent, buckets = size * 2 * (count - 1) / count, 1 + math.ceil(size / _BUCKET_BYTES)
    exchange = wire.seconds(sent) + buckets * (count - 1) * wire.rtt_seconds
    alone = max(job.step_seconds[host] for host in hosts)
    first_ready = alone * (1 - _BACKWARD + _BACKWARD / buckets)
    step = max(first_ready + exchange, alone + exchange / buckets)
    return Prediction(step, job.steps * step / count, 1.0, sent)


def predict_gradients(job: Workload, sites: Sequence[Site], wire: Wire) -> Prediction:
    """With one open port, island 0 receives from each other island and then answers each."""
    sent = (len(sites) - 1) * job.parameters * schedule.GRADIENT_BITS / 8
    work = _EXCHANGE_SECONDS * job.parameters / min(site.ranks for site in sites)
    step = max(site.step_seconds for site in sites) + work + 2 * (wire.seconds(sent) + wire.rtt_seconds)
    largest = max(site.hosts for site in sites)
    gain = (sum(site.hosts for site in sites) / largest) ** _GRADIENTS_SHARE
    return Prediction(step, job.steps / largest * step / gain, _GRADIENTS_SHARE, sent)


def predict_rounds(job: Workload, sites: Sequence[Site], wire: Wire) -> Prediction:
    """Each site keeps its own pace. A link that is too slow lengthens the round, and not the step."""
    best = max(sites, key=lambda site: site.speed)
    each = job.parameters / min(site.ranks for site in sites)
    given = job.bits or (CHOSEN["bits"] if job.every else None)
    for bits in [given] if given else [schedule.FINE_BITS, schedule.BITS]:
        sent = (len(sites) - 1) * job.parameters * bits / 8
        turn = 2 * wire.seconds(sent) + 3 * Method.fragments * wire.rtt_seconds + each * _MERGE_SECONDS
        aimed = min(schedule.longest(len(sites)), 8 * sent / schedule.USUAL_RATE / best.step_seconds)
        every = math.ceil(max(job.every or max(schedule.SHORTEST, aimed), turn / best.step_seconds))
        if every <= schedule.FINE_UP_TO:
            break
    step = best.step_seconds + min(
        each * _ROUND_SECONDS / every, schedule.ROUNDS_MAY_TAKE * best.step_seconds
    )
    more, steps = sum(site.speed for site in sites) / best.speed, job.steps / best.hosts
    grown = math.log(steps / every / _USELESS_TURNS, _ENOUGH_TURNS / _USELESS_TURNS)
    share = _BEST_SHARE * min(max(grown, 0.0), 1.0)
    return Prediction(step, steps * step / more**share, share, sent / every, every)


def island_step(job: Workload, hosts: Sequence[str], wires: Wires) -> float:
    """Infinite if two of the hosts have no known link."""
    pairs = [frozenset(pair) for pair in combinations(hosts, 2)]
    if not all(pair in wires for pair in pairs):
        return math.inf
    if not pairs:
        return job.step_seconds[hosts[0]]
    return predict_ddp(job, hosts, slowest([wires[pair] for pair in pairs])).step_seconds


def form_islands(job: Workload, hosts: Sequence[str], wires: Wires) -> list[list[str]]:
    """Joins hosts along their fastest links first, for as long as DDP among them stays worth its wait."""
    island_of: dict[str, tuple[str, ...]] = {host: (host,) for host in hosts}
    refused: set[frozenset[tuple[str, ...]]] = set()
    for first, second in sorted(wires, key=lambda pair: -wires[pair].bits_per_second):
        one, other = island_of[first], island_of[second]
        if one == other or frozenset((one, other)) in refused:
            continue
        alone = harmonic_mean(job.step_seconds[host] for host in one + other)
        if island_step(job, one + other, wires) <= alone * TOLERATED_SLOWDOWN:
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
