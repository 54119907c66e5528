"""One rank's share of its island's copy of the run: shared weights and momentum, kept up with the history.

It follows round by round. To join, to be repaired, or after a long absence, a mirror fetches the tensors
whose hashes differ from a donor's. Rounds then go through that mirror, until all its parts are of one round.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from skerry import accelerator
from skerry.errors import SetupError
from skerry.island import copies, gradients
from skerry.island.buffers import FlatWeights
from skerry.island.connection import Connection, Requests
from skerry.island.masters import Masters
from skerry.island.merger import TileMerger
from skerry.island.mirror import MOMENTUM, Item, Mirror, Remote, fetch_items, hashes_in, in_step
from skerry.island.plan import Plan
from skerry.island.serve import Server
from skerry.island.shared import Sent, SharedWeights
from skerry.island.updates import OuterStep
from skerry.link import local
from skerry.link.wire import Read
from skerry.log import log
from skerry.protocol.messages import Digest
from skerry.protocol.screening import KEPT_ROUNDS
from skerry.tensors.boxes import Box
from skerry.tensors.layout import Piece
from skerry.tensors.model import Model
from skerry.tensors.parts import Part, Source
from skerry.tensors.ranks import Ranks

_DAMAGED = (
    "Rank %d's shared weights have the wrong hash: they changed between two rounds. Check that machine's "
    "memory."
)


class BareReplica:
    """With no model, as a standalone coordinator keeps it."""

    def __init__(self, plan: Plan, ranks: Ranks, shared: FlatWeights) -> None:
        self.plan, self.shared, self.round, self.taken, self._ranks = plan, shared, 0, 0, ranks
        helper = accelerator.for_side_threads(max(self.shared.devices, key=str))
        self.merger, self._summer = TileMerger(plan, ranks.rank, helper), gradients.Summer(plan)
        self.server = Server(plan, ranks, self.shared, self.merger)
        self.server.facts = self._facts
        self.has_momentum, self._fetching = False, True
        self._frozen: dict[str, Any] = {}
        """What islands compare their frozen weights by."""
        self._mirror: Mirror | None = None
        self._differed: set[str] = set()
        """The tensors that the last fetch was for."""
        self._horizon = 0
        """The latest round that any piece of the island holds."""
        self._damaged_at = -KEPT_ROUNDS
        self._steps: dict[int, OuterStep] = {}
        self._routed = ranks.rank > 0
        """Whether the link has the present routes, or gets them from another rank."""

    @property
    def whole(self) -> bool:
        """Whether all its pieces are of one round."""
        return not (self._fetching or self._mirror)

    def enter(self) -> None:
        accelerator.use_side_streams(self.shared.devices)

    def work(self, job: local.Merge | local.Stepped | local.Sum | Read) -> local.Request | None:
        """Runs on the connection's reading thread."""
        if isinstance(job, local.Merge):
            return self.merger.merge(job)
        if isinstance(job, local.Sum):
            return self._summer.add(job)
        if isinstance(job, Read):
            return local.Transfer(answer) if (answer := self.server.answer(job)) else None
        index, round = job.piece.tile, job.facts.round
        step = self._steps.setdefault(round, self._new_step())
        if index in self.merger.momentum:
            self.merger.commit(job.facts, index, job.piece.data)
        if any(piece in self.shared.held for piece in self.plan.tiles[index].pieces):
            if self._mirror or round > self.round + 2:
                step.packed.append(job.piece)
            else:
                step.stage(index, job.piece.data)
        return None

    def advance(self, order: local.Step, sent: Sent) -> None:
        step = self._steps.pop(order.round, None) or self._new_step()
        self._unfreeze(order.unfrozen)
        if order.restore:
            self._fetching, self._mirror = not order.included, None
        else:
            self._apply(order, step, sent)
        self.has_momentum |= not order.restore
        self._reach(order.round)

    def fetch(self, order: local.Fetch, link: Connection, keep: float | None = None) -> bool:
        """Fetches what differs from the donor's. Returns whether all arrived."""
        self._unfreeze(order.unfrozen)
        self._fetching, self._mirror, self._differed = True, None, set()
        mirror, specs = (
            Mirror(self.plan, self.shared.held, self.shared, order.round),
            self.plan.run_spec.tensors,
        )
        try:
            source, own = Remote(link, order.donor, "weights", self._ranks), self.shared.hashes()
            names = [spec.name for spec in specs]
            hashes = dict(zip(names, self._ranks.summed([own[name] for name in names]), strict=True))
            theirs = hashes_in(source)
            self._differed = {name for name in names if name not in theirs or theirs[name][1] != hashes[name]}
            mirror.skip_equal(source, lambda piece, _: self._name(piece) not in self._differed)
            in_step(self._ranks, mirror.fetch(source))
            self._horizon = max(mirror.horizon, self._fetch_momentum(source, self._differed))
            self._fetch_frozen(
                source.trees[0], lambda: Remote(link, order.frozen_from, "weights", self._ranks)
            )
        except SetupError as error:
            if self._ranks.rank == 0:
                log.warning("Fetching the shared weights failed, and will be tried again. %s", error)
            return False
        self._mirror = mirror
        return True

    def adopt(self, order: local.Adopt) -> None:
        self._unfreeze(order.unfrozen)
        self._fetching, self._damaged_at = False, order.round if order.incomplete else -KEPT_ROUNDS
        if order.incomplete:
            self._set_rounds(order.round)
            if self._ranks.rank == 0:
                log.warning("No island could give the shared weights, so this one goes on with those it has.")
        [self._horizon] = self._ranks.highest(self._horizon)
        self._reach(order.round)

    def abandon(self) -> None:
        """Its weights are then those from which a run may start."""
        self.round = 0
        self._steps.clear()
        self._set_rounds(0)

    def report(self) -> Requests:
        """What tells the link, from the sending thread, that one more order has been carried out."""
        audits = [buffer.audit() for buffer in self.shared.buffers]
        count, round, whole = self.taken, self.round, self.whole
        routes = [] if self._routed else [self.plan.routes()]
        self.taken, self._routed = count + 1, True

        def requests() -> Iterator[local.Request]:
            yield from routes
            value = sum(audit.complete().digest for audit in audits)
            for audit in (audit for audit in audits if audit.damaged):
                audit.damaged, self._damaged_at = False, round
                log.warning(_DAMAGED, self._ranks.rank)
            averages = sum(audit.averages for audit in audits) % 2**64
            digest = Digest(round, value % 2**64, round - self._damaged_at < KEPT_ROUNDS, averages)
            yield local.Taken(count, digest if whole else None)
            self.merger.settle()

        return requests

    def _apply(self, order: local.Step, step: OuterStep, sent: Sent) -> None:
        if self._mirror:
            return self._mirror.apply(order.round, step.packed)
        for buffer in self.shared.of_round(order.round):
            with buffer.advancing(order.round) as values:
                step.apply(buffer, values)

    def _reach(self, round: int) -> None:
        if self._mirror and round >= self._horizon:
            self._mirror = None
            self.shared.renumber(round)
        self.round = round
        self.merger.applied(round)

    def _set_rounds(self, round: int) -> None:
        self._mirror = None
        self.shared.renumber(round)
        self.merger.renumber(round)

    def _new_step(self) -> OuterStep:
        return OuterStep(self.plan.tiles, lambda piece: self.shared.held.get(piece))

    def _name(self, piece: Piece) -> str:
        return self.plan.tiles[piece.tile].spec.name

    def _unfreeze(self, tensors: Iterable[int]) -> None:
        if self.plan.unfreeze(tensors):
            self.shared.take_on(self.round)
            self.merger.take_on()
            self.server.take_stock()
            frozen, hashes = self.plan.frozen(), self._frozen.get("frozen", {})
            self._frozen = self._frozen | {"frozen": {name: hashes[name] for name in frozen & hashes.keys()}}
            self._routed = self._ranks.rank > 0

    def _facts(self) -> dict[str, object] | None:
        return {**self._frozen, "momentum": self.has_momentum, "taken": self.taken} if self.whole else None

    def _fetch_frozen(self, facts: dict[str, Any], donor: Callable[[], Source]) -> None:
        self._frozen = {key: facts[key] for key in ("frozen", "rounded")}

    def _fetch_momentum(self, source: Source, names: set[str], round: int | None = None) -> int:
        """As of that round, or else of the source's. Returns the latest of those."""
        items, rounds = [], [0]

        def take(index: int, values: Tensor, parts: dict[Box, int]) -> None:
            self.merger.replace(index, values, parts if round is None else dict.fromkeys(parts, round))
            rounds.append(max(parts.values()))

        for index in self.merger.momentum:
            tile = self.plan.tiles[index]
            if tile.spec.name in names and (key := MOMENTUM + tile.spec.name) in source:
                items.append(Item(key, tile.box, functools.partial(take, index)))
            elif tile.spec.name in names:
                self.merger.replace(index, None, {})
        in_step(self._ranks, fetch_items(source, items))
        self.has_momentum |= any(key.startswith(MOMENTUM) for key in source)
        return max(rounds)


class Replica(BareReplica):
    """Beside a model, which moves with the shared weights."""

    shared: SharedWeights

    def __init__(
        self,
        plan: Plan,
        model: Model,
        ranks: Ranks,
        offload: bool | None = None,
        masters: Masters | None = None,
    ) -> None:
        self._model, frozen = model, copies.frozen_facts(plan, model, ranks)
        super().__init__(plan, ranks, SharedWeights(plan, model, ranks, offload, masters))
        self._fetching, self._frozen = False, frozen

    def load(self, source: Source) -> None:
        """Takes saved outer state, as of the present round. The model stands in for weights that it lacks."""
        live, mirror = self.shared.live(), Mirror(self.plan, self.shared.held, self.shared)
        in_step(self._ranks, mirror.fetch(source))
        for piece in mirror.missing:
            self.shared.write(piece, piece.box, live[piece])
        self.shared.renumber(self.round)
        self.has_momentum = False
        self._fetch_momentum(source, {spec.name for spec in self.plan.run_spec.tensors}, self.round)

    def put(self, part: Part) -> None:
        """Adds this rank's outer state to a part. Those values stay as they are until the next order."""
        accelerator.Fence(self.shared.devices).wait()
        self.server.put(part, self.has_momentum)

    def fetch(self, order: local.Fetch, link: Connection, keep: float | None = None) -> bool:
        """The model keeps all (1) or none (0) of its progress on tensors that change, or is not touched."""
        self._unfreeze(order.unfrozen)
        with self.shared.moving_model(keep):
            whole = super().fetch(order, link)
            merged = (tile for tile in self.plan.tiles if tile.fragment is not None)
            self.shared.spread(
                p for tile in merged if keep or tile.spec.name in self._differed for p in tile.pieces
            )
        return whole

    def changed_frozen(self) -> set[str]:
        """The frozen weights that no longer have their hash. Every rank calls this."""
        now = copies.compare_tensors(copies.frozen_in(self.plan, self._model), self._ranks)[0]
        return {name for name, hash in now.items() if hash != self._frozen["frozen"][name]}

    def _apply(self, order: local.Step, step: OuterStep, sent: Sent) -> None:
        """A lone island's model is left as it is, and the shared weights follow it."""
        if not self._mirror:
            return self.shared.advance(order.round, step, sent, order.scale, to_model=not order.alone)
        if order.alone:
            return self._mirror.apply(order.round, step.packed)
        if sent:
            self.shared.subtract(sent, order.scale)
        with self.shared.moving_model(1.0, fragment := (order.round - 1) % self.plan.run_spec.fragments):
            self._mirror.apply(order.round, step.packed)
            self.shared.spread(
                p for tile in self.plan.tiles if tile.fragment == fragment for p in tile.pieces
            )

    def _fetch_frozen(self, facts: dict[str, Any], donor: Callable[[], Source]) -> None:
        if not (names := copies.differing(self._frozen, facts)):
            return
        pieces = [piece for piece in self.shared.live() if self._name(piece) in names]
        mirror = Mirror(
            self.plan, (piece for piece in pieces if piece.holder == self._ranks.rank), self.shared
        )
        in_step(self._ranks, mirror.fetch(donor()))
        if self._ranks.highest(len(mirror.missing))[0]:
            raise SetupError("No island within reach has the frozen weights to give.")
        self.shared.spread(pieces)
        self._frozen = copies.frozen_facts(self.plan, self._model, self._ranks)
        if self._ranks.rank == 0:
            log.info(
                "Took the run's frozen weights, since %d tensors differed, such as %s.",
                len(names),
                min(names),
            )
