"""The tiles whose momentum this rank keeps, and their merging when its island owns them.

It runs on a side thread and needs no other rank, so an owner that is evaluating stalls nobody.
All its state and arithmetic are the host's, but for the matrix products of flattening.
"""

import math
import threading
from collections import deque
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from skerry import codec
from skerry.accelerator import HOST
from skerry.codec import Code
from skerry.island.plan import Plan
from skerry.island.updates import PackedPiece, read_step, unpack_zeros, write_step
from skerry.link import local
from skerry.link.payloads import TileData
from skerry.outer import rule
from skerry.outer.method import Settings
from skerry.tensors.boxes import Box, dtype_of, from_bytes, memory
from skerry.tensors.layout import Tile

_encoded = msgspec.msgpack.Decoder(PackedPiece)


class _Mean:
    """Of the islands' updates of one tile, which are added one at a time. Raises ValueError for a bad one."""

    def __init__(self, tile: Tile, job: local.Merge) -> None:
        self.total = job.total or sum(work for work, _ in job.updates)
        self.values = torch.zeros(tile.box.shape, dtype=dtype_of(tile.spec.dtype), device=HOST)
        self.square, self.weights, self.follows = 0.0, 0.0, True
        everyone = job.facts.last and job.facts.contributors == job.facts.islands
        self.zeros = torch.ones(tile.box.shape, dtype=torch.bool, device=HOST) if everyone else None
        self._tile, self._work = tile, 0

    def add(self, work: int, pieces: list[memoryview], scale: float) -> None:
        tile, share = self._tile, work / self.total
        if tile.spec.kind != "trainable":
            return self._add_buffer(work, pieces)
        room, self.weights = tile.box.numel, 0.0
        for encoded in map(_encoded.decode, pieces):
            box = encoded.box or tile.box
            if box.overlap(tile.box) != box or (room := room - box.numel) < 0:
                raise ValueError(f"{box} is no part of its tile of {tile.spec}")
            code = codec.unpack(encoded.data, box.numel)
            codec.add_into(self.values[box.within(tile.box)], code, share * scale)
            self.square += share * (scale * codec.norm(code)) ** 2
            self.weights, self.follows = (
                math.hypot(self.weights, encoded.weights),
                self.follows and encoded.follows,
            )
            if encoded.zeros is None:
                self.zeros = None
            elif self.zeros is not None:
                self.zeros[box.within(tile.box)] &= unpack_zeros(encoded.zeros, box.shape)
        if room:
            raise ValueError(f"it lacks values of {tile.spec}")

    def _add_buffer(self, work: int, pieces: list[memoryview]) -> None:
        """Statistics take the mean of those that changed, and counters the value of who worked most."""
        if pieces and self._tile.spec.kind != "buffer":
            raise ValueError(f"{self._tile.spec} is not merged")
        for data in pieces[:1]:
            theirs = from_bytes(_encoded.decode(data).data, self.values.dtype, self._tile.box.shape)
            if theirs.is_floating_point():
                self._work += work
                self.values.mul_(1 - work / self._work).add_(theirs, alpha=work / self._work)
            elif work > self._work:
                self.values, self._work = theirs, work


class TileMerger:
    def __init__(self, plan: Plan, rank: int, device: torch.device) -> None:
        self.lock = threading.RLock()
        """Held while the momentum changes."""
        self.momentum: dict[int, Tensor] = {}
        """As of the shared weights, once `settle` has caught up with them."""
        self._rounds: dict[int, int] = {}
        """The last round that each tile's momentum holds."""
        self._plan, self._rank, self._device = plan, rank, device
        self._waiting: dict[int, deque[tuple[local.Facts, memoryview]]] = {}
        """Each tile's committed steps that its momentum has yet to take."""
        self._copies: dict[int, tuple[Tensor, int]] = {}
        """Momentum that has run on to a later round, for merging while the ranks are a turn behind."""
        self._ahead: dict[int, dict[Box, int]] = {}
        """Parts of a fetched tile that are of later rounds than the rest."""
        self._mean: _Mean | None = None
        self._applied = 0
        self.take_on()

    def take_on(self) -> None:
        """Starts the momentum of the trained tiles that have none."""
        dtype = rule.state_dtype(self._plan.among(1))
        new = {
            index: torch.zeros(tile.box.shape, dtype=dtype, device=HOST)
            for index, tile in enumerate(self._plan.tiles)
            if tile.merger == self._rank and tile.spec.kind == "trainable" and index not in self.momentum
        }
        spec, merged = self._plan.run_spec, (tile for tile in self._plan.tiles if tile.fragment is not None)
        self._adapts_frozen = spec.mostly_frozen(sum(tile.box.numel for tile in merged) - spec.numel)
        with self.lock:
            self._rounds, self.momentum = self._rounds | dict.fromkeys(new, 0), self.momentum | new

    def merge(self, job: local.Merge) -> local.Merged | None:
        """The work-weighted mean of the islands' updates, in the entry's order, through the outer rule.

        Returns nothing while more are to come, or if an earlier one could not be read.
        """
        tile, mean, self._mean = self._plan.tiles[job.tile], self._mean, None
        if (mean := mean if job.first else _Mean(tile, job)) is None:
            return None
        for place, (work, pieces) in enumerate(job.updates, job.first):
            try:
                mean.add(work, pieces, job.scales.get(place, 1.0))
            except (ValueError, msgspec.DecodeError) as error:
                return local.Merged(job.facts.key, TileData(job.tile, memoryview(b"")), (place, str(error)))
        if job.more:
            self._mean = mean
            return None
        data = self._step(job, tile, mean) if tile.spec.kind == "trainable" else memory(mean.values)
        return local.Merged(job.facts.key, TileData(job.tile, memoryview(data)))

    def commit(self, facts: local.Facts, index: int, step: memoryview) -> None:
        """Every island follows the momentum, so that any can become the tile's owner."""
        with self.lock:
            self._waiting.setdefault(index, deque()).append((facts, step))

    def applied(self, round: int) -> None:
        """The shared weights have reached that round."""
        self._applied = round

    def settle(self) -> None:
        for index in list(self._waiting):
            self.settled(index)

    def settled(self, index: int) -> tuple[Tensor, int]:
        """The momentum of the shared weights, and its last round. It stays as it is until `applied`."""
        with self.lock:
            steps = self._waiting.get(index)
            while steps and steps[0][0].round <= self._applied:
                self._rounds[index] = self._take(
                    index, self.momentum[index], self._rounds[index], *steps.popleft()
                )
            if not steps:
                self._waiting.pop(index, None)
                self._copies.pop(index, None)
            return self.momentum[index], self._rounds[index]

    def replace(self, index: int, values: Tensor | None, parts: dict[Box, int]) -> None:
        """`parts` has the last round that each part of the values holds."""
        with self.lock:
            own = self.settled(index)[0]
            own.zero_() if values is None else own.copy_(values)
            self._rounds[index] = first = min(parts.values(), default=0)
            self._ahead[index] = {box: round for box, round in parts.items() if round > first}
            self._copies.pop(index, None)

    def renumber(self, round: int) -> None:
        """From now on, the momentum counts as of that round."""
        with self.lock:
            self.settle()
            self._rounds, self._ahead, self._copies = dict.fromkeys(self._rounds, round), {}, {}
            self.applied(round)

    def _newest(self, index: int) -> Tensor:
        """After all the steps that have committed."""
        with self.lock:
            values, round = self.settled(index)
            if steps := self._waiting.get(index):
                known = self._copies.get(index)
                values, round = known if known and known[1] >= round else (values.clone(), round)
                for step in steps:
                    round = self._take(index, values, round, *step)
                self._copies[index] = (values, round)
            return values

    def _take(self, index: int, values: Tensor, round: int, facts: local.Facts, data: memoryview) -> int:
        """Advances momentum of that round by a step, unless it has that. Returns its round."""
        if facts.round <= round:
            return round
        step = read_step(self._plan.tiles[index], data)
        assert isinstance(step, Code)
        whole, ahead = self._plan.tiles[index].box, self._ahead.get(index, {})
        spared = [values[box.within(whole)] for box, held in ahead.items() if held >= facts.round]
        before = [part.clone() for part in spared]
        rule.commit(values, step, *self._rule(facts))
        for part, old in zip(spared, before, strict=True):
            part.copy_(old)
        return facts.round

    def _step(self, job: local.Merge, tile: Tile, mean: _Mean) -> bytes:
        part = mean.total / (mean.total + job.facts.idle_weight)
        values = mean.values.mul_(part) if job.facts.idle_weight else mean.values
        settings, turn = self._rule(job.facts)
        step = rule.propose(
            values.view(tile.box.shape[-2:]) if tile.spec.stacked else values,
            self._newest(job.tile),
            settings,
            replace(turn, averaged=mean.follows),
            part * math.sqrt(mean.square),
            math.inf if self._adapts_frozen else mean.weights,
            self._device,
        )
        return write_step(step, mean.zeros)

    def _rule(self, facts: local.Facts) -> tuple[Settings, rule.Turn]:
        known = (facts.contributors, facts.clock, facts.last, facts.islands == 1)
        turn = rule.Turn(*known, plain=facts.plain, led=facts.led)
        return self._plan.among(facts.islands, facts.schedule), turn
