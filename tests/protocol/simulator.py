"""A seeded world of toy islands around the real core: crashes, restarts, delay, reordering and partitions.

python -m tests.protocol.simulator 100000     runs that many schedules
python -m tests.protocol.simulator 1 417      replays schedule 417, with its transcript
"""

import collections
import heapq
import itertools
import random
import sys
import time

from msgspec.structs import replace

from skerry.protocol.messages import Accept, Part, Propose
from skerry.protocol.position import Position
from tests.protocol.toy import FRAGMENTS, Checkpoint, Tiles, Toy

TICKS = 20
"""Events fall on this many instants a second, so that many coincide."""
MERGED_WITHIN = 12
"""Rounds in which every member's work must be merged, once the faults have stopped."""


class Session:
    def __init__(self, world, first, second):
        self.world, self.ends, self.broken = world, (first, second), False

    def other(self, toy):
        return self.ends[toy is self.ends[0]]

    def carries(self):
        return not self.broken and self.world.joined(*self.ends)

    def sever(self, notice):
        """Nothing more gets through. Each end finds out in its own time."""
        if not self.broken:
            self.broken = True
            for end in self.ends:
                self.world.after(self.world.random.uniform(0, notice), end, self.close, end)

    def close(self, end):
        if end.sessions.get(self.other(end).id) is self:
            del end.sessions[self.other(end).id]
            end.node.disconnected(self.other(end).id)


class World:
    def __init__(self, seed, islands, open_sites, *, founders=None, hub=False, relay=False):
        self.random, self.verbose = random.Random(seed), False
        self.founders, self.hub, self.open = founders or islands, hub or relay, {0, *open_sites}
        self.size = self.founders - self.hub
        """GLOBAL_WORLD_SIZE."""
        self.relay, self.incomplete = relay, False
        """Whether site 0 is a relay, and whether it has outlived every island that held some round."""
        self.disks = {}
        """What the sites that have a checkpoint folder keep in it."""
        self.checkpoints, self.deleted, self.saves = collections.defaultdict(list), {}, 0.0
        """Each site's, the last that a person has deleted there, and the chance of a save at any step."""
        self.latency, self.pace, self.history_bytes = 0.1, 1.0, 1 << 20
        self.spikes = 0.0
        """The chance that an update is a thousand times its usual size."""
        self.encoding = {}
        """Seconds that a site's islands take to encode an update."""
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        self.sites, self.everyone, self.cuts = [None] * islands, {}, set()
        self.chosen, self.accepted, self.overruled = {}, collections.defaultdict(set), 0
        self.transcript, self.trap, self._ballots = [], None, {}
        for site in range(self.founders):
            self.after(self.random.uniform(0, 0.5), None, self.restart, site)
        self.after(0.5, None, self._dial)

    def at(self, moment, toy, function, *arguments):
        heapq.heappush(
            self._queue, (-(-moment * TICKS // 1) / TICKS, next(self._order), toy, function, arguments)
        )

    def after(self, seconds, toy, function, *arguments):
        self.at(self.now + seconds, toy, function, *arguments)

    def delay(self):
        draw = self.random.random()
        return self.latency * (draw if draw < 0.97 else 400 * (draw - 0.97))

    def job_time(self):
        return self.delay() if self.random.random() < 0.2 else 0

    def run(self, until, seconds=120):
        """Runs until the condition holds, and fails if it does not in time."""
        deadline, queue = self.now + seconds, self._queue
        while not until():
            assert self.now < deadline, f"no progress: {[(t.site, t.node.waiting()) for t in self.living()]}"
            self.now, woken = queue[0][0], {}
            while queue and queue[0][0] <= self.now + 1e-9:
                _, _, toy, function, arguments = heapq.heappop(queue)
                if toy is None or toy.alive:
                    function(*arguments)
                    woken[toy] = None
            for toy in woken:
                if toy and toy.alive:
                    self._poll(toy)

    def wait(self, seconds):
        until = self.now + seconds
        self.run(lambda: self.now >= until, seconds + 1)

    def _poll(self, toy):
        for action in toy.node.poll(self.now):
            if toy.alive:
                toy.perform(action)
        if toy.wake <= self.now or toy.node.wake < toy.wake:
            toy.wake = toy.node.wake
            self.at(toy.wake + 1e-6, toy, int)

    def living(self):
        return [toy for toy in self.sites if toy and toy.alive]

    def note(self, text):
        self.transcript.append(text)
        if self.verbose:
            print(f"{self.now:6.2f} {text}")

    # The network

    def joined(self, one, two):
        if self.relay and one.site and two.site:
            hub = self.sites[0]
            return all(end.id in hub.sessions and hub.sessions[end.id].carries() for end in (one, two))
        return one.alive and two.alive and (one.site, two.site) not in self.cuts

    def _dial(self):
        for toy in self.living():
            state = toy.node.state
            listed = [self.everyone[id] for id, m in state.members.items() if m.address] if state else []
            for target in self.sites if self.relay else [self.sites[0], *listed]:
                if (
                    target
                    and target is not toy
                    and target.id not in toy.sessions
                    and self.joined(toy, target)
                ):
                    self._connect(toy, target)
        self.after(0.5, None, self._dial)

    def _connect(self, caller, callee):
        states = [toy.node.state for toy in (caller, callee)]
        if caller.island.relays:
            return
        if all(states) and states[0].run != states[1].run:
            for end, other, state in [(caller, callee, states[1]), (callee, caller, states[0])]:
                end.node.met(other.island.name, state.position)
                self.after(0, end, int)
            return
        session = Session(self, caller, callee)
        for end in session.ends:
            other = session.other(end)
            end.sessions[other.id] = session
            end.node.connected(other.node.me, end is caller, self.now)
            for known in session.ends:
                if known.site in self.open:
                    end.node.reachable(known.id, f"site {known.site}")
            self.after(0, end, int)

    def transmit(self, sender, to, message):
        if (session := sender.sessions.get(to)) is None:
            return
        if type(message) is Propose:
            self._ballots[message.ballot] = message.entry.key
        elif type(message) is Accept:
            self.accepted[self._ballots[message.ballot]].add(sender)
        if not session.broken:
            receiver = session.other(sender)
            self.after(self.delay() + 1e-3, receiver, self._deliver, session, sender, receiver, message)
        if self.trap and self.trap(sender, message):
            self.trap = None
            self.after(0, None, self.crash, sender.site)

    def _deliver(self, session, sender, receiver, message):
        if receiver.sessions.get(sender.id) is session and self._passes(sender, receiver):
            if type(message) is Part and self.random.random() < 0.2:
                message = replace(message, data=Tiles(message.data.contents, complete=False))
                self.after(self.delay(), receiver, self._complete, session, message.data)
            receiver.node.receive(sender.id, message, self.now)

    def _passes(self, sender, receiver):
        if self.relay and sender.site and receiver.site:
            return not self.cuts & {(0, sender.site), (0, receiver.site)}
        return (sender.site, receiver.site) not in self.cuts

    def _complete(self, session, tiles):
        tiles.complete = not session.broken

    # Faults

    def crash(self, site):
        if (toy := self.sites[site]) and toy.alive:
            self.note(f"! i{site} dies")
            toy.alive = False
            for session in toy.sessions.values():
                session.sever(self.random.choice((0.1, 0.1, 4)))
            if toy.island.relays:
                self._sever_the_cut_off(0.1)

    def restart(self, site):
        self.crash(site)
        toy = self.sites[site] = Toy(self, site, self.random.getrandbits(48))
        self.everyone[toy.id], toy.encoding = toy, self.encoding.get(site, 0)
        self.after(0, toy, toy.step)

    def partition(self, pairs):
        self.note(f"! cut {sorted(pairs)[:6]}")
        self.cuts |= {*pairs, *((b, a) for a, b in pairs)}
        self._sever_the_cut_off(3)

    def _sever_the_cut_off(self, notice):
        for toy in self.living():
            for session in toy.sessions.values():
                if not session.carries():
                    session.sever(notice)

    def isolate(self, side):
        self.partition({(a, b) for a in side for b in range(len(self.sites)) if b not in side})

    def heal(self):
        self.note("! healed")
        self.cuts = set()

    # Checks

    def committed(self, toy, action):
        """One history: an entry has no rival, unless everyone who voted for it has died. With checkpoint
        folders, everyone who holds it must have died too."""
        entry = action.entry
        earlier = self.chosen.setdefault(entry.parent, {})
        if entry.key not in earlier:
            for key in earlier:
                # Under a relay a vote is a receipt for the tiles, and only the relay's own counts.
                voters = [voter for voter in self.accepted[key] if voter.island.relays or not self.relay]
                assert not any(voter.alive for voter in voters), f"two entries {entry.index}"
                holders = (other.node.state for other in self.living() if other.node.state)
                self.overruled += any(self._descends(state.key, key) for state in holders)
                assert not (self.overruled and len(self.disks) == len(self.sites)), "a round was overruled"
            earlier[entry.key] = entry
            self.accepted[entry.key].add(toy)
            self._tell(toy, action)
        assert earlier[entry.key] == entry, "one key for two entries"

    def _descends(self, key, ancestor):
        return key == ancestor or any(self._descends(key, child) for child in self.chosen.get(ancestor, ()))

    def _tell(self, toy, action):
        if round := action.entry.round:
            names = " ".join(sorted(action.before.name(work.island) for work in round.work))
            self.note(f"i{toy.site} commits round {action.after.round}: {names}")
        for event in action.events:
            self.note(f"{event.island} {event.kind}: {event.reason}".rstrip(": "))

    def _check_that_all_are_merged(self):
        """However slowly an island encodes, each fragment gets its work within a bounded number of rounds."""
        if not self.encoding or self.overruled or self.incomplete:
            return
        first = self.living()[0]
        limit = first.state.round + MERGED_WITHIN
        due = [(toy, f, toy.steps) for toy in self.living() if toy.island.trains for f in range(FRAGMENTS)]

        def merged():
            left_out = [toy.site for toy, f, steps in due if toy.alive and toy.merged[f] < steps]
            assert not left_out or first.state.round < limit, f"left out of every round: {left_out}"
            return not left_out

        self.run(merged, 600)

    def settle(self):
        """Progress and no loss: everyone finishes, with the same ledger, which holds all their steps."""

        def united():
            states = [toy.node.state for toy in self.living()]
            for toy in self.living():
                # Survivors cut off while all the founders were restarted are left with a run of their own.
                first, own = self.sites[0].node.state, toy.node.state
                if first and own and first.position.foreign(own.position):
                    self.restart(toy.site)
            ids = {toy.id for toy in self.living()}
            return all(s and s.started and s.key == states[0].key and set(s.members) == ids for s in states)

        self.run(united)
        target = self.living()[0].node.state.round + 1
        self.run(lambda: united() and all(toy.state and toy.state.round >= target for toy in self.living()))
        self._check_that_all_are_merged()

        def closed():
            for toy in self.living():
                if not toy.stopping:
                    self.after(0, toy, toy.stop, "finishing")
            return all(toy.state and toy.state.closed for toy in self.living())

        self.run(closed)
        first, *others = (toy for toy in self.living() if not toy.island.relays)
        for toy in (first, *others):
            assert (toy.ledger, toy.checksum) == (first.ledger, first.checksum), "different weights"
            if (
                toy.island.trains
                and toy.id in first.state.members
                and not (self.overruled or self.incomplete)
            ):
                merged = [first.ledger.get((toy.id, fragment), 0) for fragment in range(FRAGMENTS)]
                assert merged == [toy.steps] * FRAGMENTS, "work was lost"


def _fault(world):
    """Strikes once, at a random site."""
    chance, count = world.random, len(world.sites)
    site = chance.choice([0, chance.randrange(count), chance.randrange(count)])
    toy, kind = world.sites[site], chance.random()
    if toy is None or not toy.alive or kind < 0.1:
        world.restart(site)
    elif kind < 0.25:
        world.crash(site)
    elif kind < 0.45:
        phase = chance.choice(
            ["Share", "Part", "Propose", "Accept", "Commit", "Commit", "Prepare", "Promise"]
        )
        world.trap = lambda _, message: type(message).__name__ == phase
    elif kind < 0.6:
        world.isolate({site, *chance.sample(range(count), chance.randrange(count // 2 + 1))})
    elif kind < 0.68:
        world.partition({(site, chance.randrange(count))})
    elif kind < 0.76:
        world.heal()
    elif kind < 0.88 and toy.sessions:
        chance.choice(list(toy.sessions.values())).sever(1)
    elif kind < 0.92:
        toy.poisoned = True
    elif kind < 0.96:
        toy.checksum, toy.damaged = toy.checksum + 1, chance.random() < 0.8
    elif toy.island.trains:
        world.after(0, toy, toy.stop, "leaving")
        world.after(chance.uniform(1, 3), toy, world.crash, site)


def simulate(seed, verbose=False):
    chance = random.Random(-seed - 1)
    count = chance.choice((2, 2, 3, 3, 3, 3, 3, 4, 4, 5))
    if seed % 100 == 99:
        count = chance.randint(17, 64) if seed % 2000 == 1999 else chance.randint(6, 10)
    if seed % 10000 == 1999:
        count = 64
    share = chance.choice((0, 0.5, 1, 1))
    open_sites = [site for site in range(count) if chance.random() < share]
    founders = count - (count > 2 and chance.random() < 0.3)
    hub, relay = chance.random() < 0.1, seed % 10 == 7
    world = World(seed, count, () if relay else open_sites, founders=founders, hub=hub, relay=relay)
    world.verbose = verbose
    if seed % 10 != 5:
        world.disks = dict.fromkeys(range(world.hub, count), ())
    world.latency = chance.choice((0.02, 0.05, 0.2))
    world.history_bytes = chance.choice((100, 1 << 20))
    if seed % 10 == 3:
        world.encoding = {chance.randrange(count): chance.uniform(1, 12)}
    world.spikes = 0.2 * (seed % 10 == 4)
    moment = chance.uniform(1.5, 4)
    for _ in range(chance.randint(1, 5)):
        world.at(moment, None, _fault, world)
        moment += chance.choice((0.1, 1, 3)) * chance.random()
    world.run(lambda: world.now > moment + 1)
    world.heal()
    world.trap = None
    healed = world.now
    world.run(lambda: world.now > healed and not any(toy.stopping for toy in world.living()))
    for site, toy in enumerate(world.sites):
        if toy is None or not toy.alive:
            world.restart(site)
    world.settle()
    return world


def _holds(ledger, saved):
    return all(ledger.get(work, 0) >= steps for work, steps in saved.ledger)


def _all_die(world, chance):
    """Some after a long time cut off, in which they have trained on and saved."""
    world.isolate(set(chance.sample(range(len(world.sites)), chance.randrange(len(world.sites)))))
    world.wait(chance.uniform(0, 12))
    for site in range(len(world.sites)):
        world.crash(site)


def _some_live_on_cut_off(world, chance):
    """The others finish, or die, and some of those may go on in a new run before the cut is healed."""
    alone = chance.choice([toy for toy in world.living() if not toy.state.decides([toy.island])])
    world.isolate({alone.site})
    world.wait(chance.uniform(4, 12))
    others = [toy for toy in world.living() if toy is not alone]
    if chance.random() < 0.6:
        for toy in others:
            world.after(0, toy, toy.stop, "finishing")
        world.wait(20)
    for toy in others:
        world.crash(toy.site)
    if alone.site and len(others) > world.hub and chance.random() < 0.5:
        world.wait(5)
        world.size -= 1
        for toy in others:
            world.restart(toy.site)
        world.wait(10)


def _a_joiner_brings_an_old_experiment(world, chance):
    site = len(world.sites)
    world.sites.append(None)
    world.checkpoints[site] = [Checkpoint(Position(10**6, "old", "old"), 10**6, ((("old", 0), 1),), 7)]
    world.restart(site)
    world.run(lambda: all(toy.state and world.sites[site].id in toy.state.members for toy in world.living()))
    world.sites[site].save()
    world.checkpoints[site].sort(key=lambda saved: saved.position.order)
    world.size += 1
    _all_die(world, chance)


def _the_newest_checkpoints_are_deleted(world, chance):
    """A standalone coordinator or relay lives on. Returns work that the run must no longer have."""
    trainers = [toy for toy in world.living() if toy.island.trains]
    for toy in trainers:
        toy.save()
    world.saves = 0
    world.wait(6)
    for toy in trainers:
        toy.save()
        world.crash(toy.site)
        world.deleted[toy.site] = (bad := world.checkpoints[toy.site].pop()).position
    return bad


ENDINGS = (
    _all_die,
    _some_live_on_cut_off,
    _a_joiner_brings_an_old_experiment,
    _the_newest_checkpoints_are_deleted,
)


def simulate_resuming(seed, verbose=False):
    """A resumed run holds the longest committed history that any of its islands saved."""
    chance = random.Random(-seed - 1)
    count, hub, relay = chance.choice((2, 3, 3, 3, 4, 5)), chance.random() < 0.25, chance.random() < 0.1
    count += hub or relay
    share = chance.choice((0, 0.5, 1, 1))
    open_sites = [site for site in range(count) if chance.random() < share and not relay]
    world = World(seed, count, open_sites, hub=hub, relay=relay)
    world.verbose, world.saves, world.latency = verbose, chance.choice((0.1, 0.5)), chance.choice((0.02, 0.2))
    world.disks = dict.fromkeys(range(world.hub, count), ())
    world.run(lambda: all(toy and toy.state and toy.state.round > 1 for toy in world.sites))
    for toy in world.living():
        toy.save()
    bad = chance.choice(ENDINGS)(world, chance)
    # Whose work each checkpoint holds shows which is the newest, whatever its position says.
    saved = [own[-1] for own in world.checkpoints.values() if own]
    newest = max(saved, key=lambda one: sum(steps for _, steps in one.ledger))
    forked = not all(_holds(dict(newest.ledger), one) for one in saved)
    world.heal()
    for site, toy in enumerate(world.sites):
        if not toy.alive:
            world.after(chance.choice((0, 0.3, 5)) * chance.random(), None, world.restart, site)
    world.wait(5.1)
    world.settle()
    ledger = world.sites[-1].ledger
    assert ("old", 0) not in ledger, "an old experiment was resumed"
    assert forked or _holds(ledger, newest), "saved work was lost"
    assert not (bad and _holds(ledger, bad) and not _holds(dict(newest.ledger), bad)), "going back was undone"
    return world


def main(count, first=0):
    totals, began = collections.Counter(), time.process_time()
    for seed in range(first, first + count):
        try:
            world = (simulate_resuming if seed % 5 == 1 else simulate)(seed, verbose=count == 1)
        except Exception as error:
            error.add_note(f"in schedule {seed}")
            raise
        totals.update(
            schedules=1, entries=sum(map(len, world.chosen.values())), overruled=world.overruled > 0
        )
        totals.update({"with folders": len(world.disks) == len(world.sites), "relayed": world.relay})
        totals.update(takeovers=sum("took over" in line for line in world.transcript))
        totals.update(
            resumed=bool(world.checkpoints[1]), abandoned=any("abandons" in line for line in world.transcript)
        )
        totals.update(clips=sum("clipped" in line for line in world.transcript))
        totals["most islands"] = max(totals["most islands"], len(world.sites))
        if (seed + 1) % 5000 == 0 or seed + 1 == first + count:
            print(dict(totals), f"{time.process_time() - began:.0f} s", flush=True)
    return totals


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
