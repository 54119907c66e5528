"""A toy island around the real core. Its "weights" are a ledger of whose steps have been merged."""

import dataclasses
import math
from typing import NamedTuple

from msgspec.structs import replace

from skerry.protocol import actions
from skerry.protocol.messages import Digest, Offer, Payload, Vitals
from skerry.protocol.node import Node
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.rules import Rules
from skerry.protocol.state import Island

FRAGMENTS = 2


class Tiles(Payload):
    """Stands for tiles on their way. Each receiver has its own, which is complete a little later."""

    def __init__(self, contents, complete=True):
        self.contents, self.size, self.complete = contents, 40, complete


class Checkpoint(NamedTuple):
    position: Position = NOWHERE
    steps: int = 0
    ledger: tuple = ()
    checksum: int = 0


class Toy:
    def __init__(self, world, site, id):
        self.world, self.site, self.id = world, site, id
        founder = site < world.founders
        self.island = Island(id, f"i{site}", site if founder else None, trains=not (world.hub and site == 0))
        saved = ([Checkpoint(), *world.checkpoints[site]])[-1]
        history = {"resumed": saved.steps, "position": saved.position}
        history["deleted"] = world.deleted.get(site, NOWHERE)
        self.island = replace(self.island, relays=world.relay and site == 0, **history)
        founds = world.size if site == 0 else None
        rules = Rules(FRAGMENTS, founds=founds, history_bytes=world.history_bytes)
        self.node = Node(self.island, rules, world.now, world.disks.get(site, ()))
        self.sessions = {}
        self.alive = True
        self.wake = math.inf
        # The link's side: what it has applied so far.
        self.state, self.ledger, self.checksum, self.busy_until = (
            None,
            dict(saved.ledger),
            saved.checksum,
            0.0,
        )
        self.downloads, self.abandoned = {}, False
        # The ranks' side.
        self.steps, self.merged, self.pending, self.called = 0, [0] * FRAGMENTS, None, 0
        self.stopping, self.poisoned, self.damaged = None, False, False
        self.encoding, self.restoring = 0.0, None
        """Seconds that an update takes to encode, and the clock of a saved state that it wants loaded."""

    def perform(self, action):
        if type(action) is actions.Send:
            self.world.transmit(self, action.to, action.message)
        elif type(action) is actions.Called:
            self.called = max(self.called, action.round)
            self.world.after(self.world.delay(), self, self.offer, False)
        elif type(action) is actions.Fetch:
            self.world.after(self.world.delay(), self, self.download, action.donor, action.state_only)
        elif type(action) is actions.Remember:
            if self.site in self.world.disks:
                self.world.disks[self.site] = action.witnesses
        elif type(action) is actions.Refused:
            # A predecessor's last messages can arrive late enough to make its successor look like a twin.
            self.world.restart(self.site)
        else:
            if type(action) is actions.Apply:
                self.world.committed(self, action)
            elif type(action) is actions.Abandon:
                self.world.note(f"i{self.site} abandons its run: {action.reason}")
                while self.sessions:
                    self.sessions.popitem()[1].sever(0.1)
            self.work(getattr(self, type(action).__name__.lower()), action)

    def tell(self, **changes):
        self.node.tell(dataclasses.replace(self.node.condition, **changes))

    def work(self, job, *arguments):
        """Jobs run one at a time and in order, like those of the link's worker."""
        self.busy_until = max(self.busy_until, self.world.now + self.world.job_time())
        self.world.at(self.busy_until, self, job, *arguments)

    def save(self):
        """Its step count runs ahead of the clock by the work that no round has taken."""
        if (state := self.state) and self.island.trains and not self.node.fetching:
            steps = state.clock + 5 * (self.steps - min(self.merged))
            saved = Checkpoint(state.position, steps, tuple(self.ledger.items()), self.checksum)
            self.world.checkpoints[self.site].append(saved)
            self.world.deleted.pop(self.site, None)

    def abandon(self, action):
        self.state, self.pending, self.called, self.abandoned = None, None, 0, True

    def adopt(self, action):
        if action.state is None:
            return
        if action.state.key in self.downloads and not action.incomplete:
            self.ledger, self.checksum = self.downloads.pop(action.state.key)
        if self.abandoned:  # Its unmerged work was for other weights.
            self.merged = [self.ledger.get((self.id, fragment), 0) for fragment in range(FRAGMENTS)]
            self.steps, self.abandoned = max(self.merged), False
        self.damaged = action.incomplete
        self.world.incomplete |= action.incomplete and self.world.relay
        self.reach(action.state)

    def split(self, action):
        if self.pending and self.pending[0] == action.round:
            shares = [Tiles((self.id, *self.pending, slot, action.owners)) for slot in range(action.owners)]
            self.node.split(action, shares)

    def merge(self, action):
        assert self.state.key == action.before.key, "merged on top of other weights"
        self.node.merged(action.entry.key, Tiles((self.id, [share.contents for share in action.shares])))

    def apply(self, action):
        assert self.state.key == action.entry.parent, "applied out of order, or twice"
        before, round = action.before, action.entry.round
        for slot, part in enumerate(action.parts):
            assert part.complete, "applied before all of it had arrived"
            owner, shares = part.contents
            assert owner == before.owners[slot], "a part from the wrong owner"
            assert [share[0] for share in shares] == [work.island for work in round.work], "a partial mean"
            for place, (island, number, first, last, share_slot, owners) in enumerate(shares):
                assert (number, share_slot, owners) == (before.round + 1, slot, len(before.owners)), (
                    "stale share"
                )
                if slot == 0 and place not in round.scales():  # Here an island keeps all of a clipped update.
                    self.enter(island, before.next_fragment, first, last)
            self.checksum = hash((self.checksum, len(shares), owner))
        if round and round.restore:
            if round.work[0].island == self.id:
                self.checksum, self.restoring = round.clock, None
        elif round and not self.island.relays:
            assert len(action.parts) == (len(before.owners) if round.work else 0), "parts are missing"
        if round and any(note[:2] == (self.id, "reset") for note in round.notes):
            self.poisoned = False
        self.reach(action.after)

    def enter(self, island, fragment, first, last):
        held = self.ledger.get((island, fragment), 0)
        assert held == first or self.world.overruled or self.world.incomplete, (
            f"steps {first}-{last} follow {held}: lost or merged twice"
        )
        self.ledger[island, fragment] = last

    def download(self, donor, state_only=False):
        session = self.sessions.get(donor)
        if not self.node.fetching:
            return
        if session and session.carries():
            source = session.other(self)
            if state_only:
                self.world.after(self.world.delay(), self, self.node.fetched, donor, source.node.state)
            else:
                source.work(self.upload, source)
        else:
            self.world.after(0.5, self, self.download, donor, state_only)

    def upload(self, source):
        if source.node.fetching or source.state != source.node.state:
            return self.world.after(0.25, self, self.download, source.id)
        copy = (source.state, dict(source.ledger), source.checksum)
        self.world.after(self.world.delay(), self, self.fetched, source.id, *copy)

    def fetched(self, donor, state, ledger, checksum):
        was_fetching = self.node.fetching
        self.node.fetched(donor, state)
        if was_fetching and not self.node.fetching:
            self.downloads[self.node.state.key] = (ledger, checksum)

    def reach(self, state):
        self.state = state
        if self.pending and self.pending[0] <= state.round:
            if state.last_round(self.id) == self.pending[0] and state.last_scale(self.id) == 1:
                self.merged[(self.pending[0] - 1) % FRAGMENTS] = self.pending[2]
            self.pending = None
        digest = None if self.island.relays else Digest(state.round, self.checksum, self.damaged)
        if self.node.state and self.node.state.run == state.run:
            self.node.applied(state.index, digest)
        if self.world.saves and (state.closed or self.world.random.random() < self.world.saves):
            self.save()
        if self.island.trains and (state.stop_at or self.island.name in state.evicted):
            self.stopping = self.stopping or ("finishing" if state.stop_at else "leaving")
        self.offer(False)

    def step(self):
        state = self.state
        if state and state.started and not self.stopping:
            self.steps += 1
            if self.world.saves and self.world.random.random() < self.world.saves:
                self.save()
            self.tell(vitals=Vitals(self.steps, self.world.pace))
        self.offer(True)
        if not self.stopping:
            self.world.after(self.world.pace * self.world.random.uniform(0.7, 1.5), self, self.step)

    def offer(self, due):
        state = self.state
        if not (state and state.started and self.island.trains) or state.closed or self.pending:
            return
        if self.stopping:
            done = all(merged == self.steps for merged in self.merged)
            self.tell(
                stage={"finishing": "finished", "leaving": "left"}[self.stopping] if done else self.stopping
            )
            if done:
                return
        if due or self.stopping or self.called == state.round + 1:
            first = self.merged[state.next_fragment]
            self.pending = (state.round + 1, first, self.steps)
            work, norm = self.steps - first, math.nan if self.poisoned else 1.0
            if self.world.spikes and self.world.random.random() < self.world.spikes:
                norm *= 1000
            offer = Offer(state.round + 1, state.clock + 1, work, work, norm, weights=1e6)
            if self.restoring:
                self.pending = (state.round + 1, first, first)
                offer = Offer(state.round + 1, self.restoring, 0, 0, 0.0, restore=True)
            if self.encoding:
                self.world.after(self.encoding, self, self.node.offer, offer)
            else:
                self.node.offer(offer)

    def stop(self, how):
        self.stopping = self.stopping or how
        self.offer(False)
