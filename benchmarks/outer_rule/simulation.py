"""Islands in one process, with Skerry's own shared weights, codec and merging, and no network or protocol."""

from collections import defaultdict

from skerry.island.gradients import Gradients, Summer
from skerry.island.plan import Plan
from skerry.island.replica import Replica
from skerry.link import local
from skerry.outer.method import DEFAULT_EVERY, Method, are_defaults
from skerry.outer.rule import closing_bits
from skerry.protocol.messages import Offer
from skerry.protocol.schedule import interval
from skerry.protocol.shares import LEADING, Lead
from skerry.protocol.state import UNFITTED
from skerry.tensors.model import Model
from skerry.tensors.ranks import Ranks


class Islands:
    """Stands in for `DiLoCo` on all the models at once. The first island owns every tile."""

    def __init__(self, models, every=None, method=None, late=2, schedule=UNFITTED):
        """A round is applied `late` steps after it is offered. `schedule` stands for a fitted one."""
        self.steps, self.sent = 0, 0.0
        """What a host would send, where all own a like share of the tiles."""
        settings = (every or DEFAULT_EVERY, method or Method(), are_defaults(every, method))
        models = list(map(Model, models))
        self._replicas = [Replica(Plan.of_model(m, Ranks(), *settings), m, Ranks()) for m in models]
        self._plan, self._schedule = self._replicas[0].plan, schedule
        self._settings = self._plan.among(len(models), schedule)
        self._late, self._round, self._in_flight, self._clock = late * self._settings.overlap, 0, None, 0
        self._lead, self._offered_at = Lead(), defaultdict(int)
        self.exchanges = bool(schedule.gradients or self._plan.method.gradients)
        self._gradients = [
            Gradients(replica.plan, model, Ranks(), replica.shared.live())
            for replica, model in zip(self._replicas, models * self.exchanges, strict=False)
        ]

    def average_gradients(self):
        share = 1 / len(self._gradients)
        parts = [
            (share, [piece for sent in own.encode() for piece in sent.pieces]) for own in self._gradients
        ]
        means = {piece.tile: piece.data for piece in Summer(self._plan).add(local.Sum(None, 0, parts)).pieces}
        self.sent += 2 * sum(map(len, means.values())) * (1 - 1 / len(parts))
        for own in self._gradients:
            own.replace(means.keys(), means)

    def step(self):
        self.steps += 1
        self._land()
        due = interval(self._settings.every, self._plan.run_spec.fragments, self._round)
        if not self._in_flight and self.steps >= self._clock + due:
            self._in_flight = (self.steps + self._late, self._merge(last=False))
        self._land()

    def _land(self):
        if self._in_flight and self.steps >= self._in_flight[0]:
            self._apply(*self._in_flight[1])

    def finish(self):
        if self._in_flight:
            self._apply(*self._in_flight[1])
        for _ in range(self._plan.run_spec.fragments):
            self._apply(*self._merge(last=True))
        for replica in self._replicas:
            replica.shared.rebase(0.0)

    def _merge(self, last):
        count, self._round, spec = len(self._replicas), self._round + 1, self._plan.run_spec
        fragment, leader = (self._round - 1) % spec.fragments, None
        bits = closing_bits(self._settings) if last else self._settings.bits
        updates = [replica.shared.encode(fragment, bits) for replica in self._replicas]
        offer = Offer(self._round, self.steps, self.steps - self._offered_at[fragment], 1, 0.0)
        sent = [list(update.requests(offer)) for update in updates]
        if spec.adapts and not (self.exchanges or spec.mostly_frozen()):
            offers = {place: own[-1].offer for place, own in enumerate(sent)}
            turn = (self.steps - self._clock) * spec.fragments
            leader = self._lead.choose(offers, turn, self.steps, 0, range(count * last))
        known = (self._round, self.steps, count, count, last, self._schedule)
        facts = local.Facts((0, self._round), *known, plain=self.exchanges, led=leader is not None)
        tiles = defaultdict(lambda: [(LEADING if place == leader else 1, []) for place in range(count)])
        size = 0.0
        for place, (*pieces, _) in enumerate(sent):
            for encoded in pieces:
                tiles[encoded.piece.tile][place][1].append(encoded.piece.data)
                size += len(encoded.piece.data) / count
        steps = [self._replicas[0].work(local.Merge(facts, *tile)).piece for tile in tiles.items()]
        self.sent += (size + sum(len(piece.data) for piece in steps)) * (count - 1) / count
        self._clock = self._offered_at[fragment] = self.steps
        return facts, updates, steps, leader

    def _apply(self, facts, updates, steps, leader):
        for place, (replica, update) in enumerate(zip(self._replicas, updates, strict=True)):
            for piece in steps:
                replica.work(local.Stepped(facts, piece))
            known = (facts.round, facts.clock, facts.islands)
            replica.advance(local.Step(*known, True, place == leader, False, False, False), update.codes)
        self._in_flight = None
