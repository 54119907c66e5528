"""What the coordinator proposes next, and whom it waits for."""

from skerry.protocol.messages import Call, Offer, Report, Unusable
from skerry.protocol.rules import BEAT
from skerry.protocol.schedule import Fitter
from skerry.protocol.screening import WILD, Hashes, Symptoms, screen
from skerry.protocol.shares import LEADING, LEADS, Lead, Shares
from skerry.protocol.state import (
    MAX_ISLANDS,
    Change,
    Command,
    Contribution,
    Entry,
    Id,
    Island,
    Round,
    State,
    listed,
)
from skerry.protocol.status import Kind
from skerry.protocol.view import View

CALL_AFTER = 0.03
"""Seconds that islands get to reach the round's end by themselves."""
PATIENCE = 2.0
"""A called island gets this many seconds and two of its steps. Each round that it misses doubles them."""
MISSES = 2
"""An island is named once it has missed this many rounds in a row, or as many turns if it takes no step."""
OUTAGE = 3
"""Times the usual steps."""
RETURN_GRACE = 3.0
"""The run does not close this soon after losing an island, in case only its connection broke."""

_NO_REPORT = Report(0)
_Note = tuple[Id, Kind, str]


class Planner:
    def __init__(self, view: View) -> None:
        self._view = view
        self._opened: tuple[int, float] | None = None
        self._unusable: dict[Id, Unusable] = {}
        self._lost_at = -float("inf")
        self._late: dict[Id, tuple[int, int]] = {}
        """How often each island was too late though it trains, and for which round last."""
        self._symptoms, self._shares, self._lead, self._fitter = Symptoms(), Shares(), Lead(), Fitter()
        self._spans: dict[int, int] = {}
        """The steps that the last updates of each fragment held."""
        self.hashes = Hashes()
        self.waiting: str | None = None

    def unusable(self, message: Unusable) -> None:
        self._unusable[message.island] = message

    def next(self, state: State, current: Entry | None) -> Round | Change | None:
        """A plan that replaces `current`, or None to leave things as they are."""
        self.waiting = None
        self._fitter.watch(state, self._view.now)
        change = self._change(state)
        if current and current.change:
            return None if change == current.change else change
        if current and current.round:
            if change.drop or change.repair or not set(state.owners) <= set(change.owners):
                return change
            spoilt = any(self._fault(state, work.island) for work in current.round.work)
            return self._round(state) if spoilt else None
        # Of two equally long histories, even an empty change makes this one the longer.
        forked = any(self._report(id).forked_at == state.index for id in self._view.peers)
        if forked or change != Change(state.coordinator, state.owners):
            return change
        return self._round(state) if state.started else None

    def _report(self, id: Id) -> Report:
        return self._view.peers[id].report or _NO_REPORT

    def _change(self, state: State) -> Change:
        view, me = self._view, self._view.me.id
        drop = self._departures(state)
        awaited = [id for id in state.members if id not in drop and not self._idle(id)]
        awaited = [id for id in awaited if not state.members[id].island.relays]
        repair = self.hashes.wrong(state, awaited)
        drop |= {
            id: "its shared weights had the wrong hash, and are being repaired" for id in repair if id != me
        }
        staying = {id: member.island for id, member in state.members.items() if id not in drop}
        admit = self._arrivals(state, staying)
        everyone = staying | {island.id: island for island in admit}
        known = {id: state.members[id].address for id in staying}
        addresses = {id: view.addresses[id] for id in everyone if id in view.addresses and not known.get(id)}
        cut_off: set[Id] = set()
        for id in everyone:
            if missing := [other for other in self._report(id).missing if other in everyone]:
                cut_off.update(missing, [id])
        central = [id for id in everyone if id not in cut_off and self._report(id).stage != "left"]
        reachable = [id for id in central if known.get(id) or id in addresses]
        coordinator, leaving = me, self._report(me).stage == "left"
        # A coordinator that nobody can connect to passes the role on too, or joiners could not find it.
        if (
            me == state.coordinator
            and not (admit or repair or view.me.relays)
            and (leaving or not (known[me] or me in addresses))
        ):
            coordinator = next(iter(reachable or (central if leaving else ())), me)
        if coordinator != me and leaving:
            drop[me] = self._report(me).farewell
        trainers = [id for id, island in everyone.items() if island.trains]
        owners = tuple(id for id in everyone if id == coordinator or id in reachable)
        if view.me.relays:
            owners = tuple(id for id in trainers if id in central) or tuple(trainers[:1])
        command = self._command(state)
        settled = (
            me == coordinator == state.coordinator
            and not (drop or admit or addresses or repair or command)
            and owners == state.owners
        )
        return Change(
            coordinator,
            owners,
            tuple(admit),
            tuple(drop.items()),
            tuple(addresses.items()),
            start=not state.started and len(trainers) >= state.size,
            close=settled and self._all_done(state),
            repair=repair,
            command=command,
        )

    def _command(self, state: State) -> Command | None:
        given = (command for id in self._view.peers for command in self._report(id).commands)
        return next((command for command in given if command.ticket not in dict(state.commands)), None)

    def _departures(self, state: State) -> dict[Id, str]:
        view, drop = self._view, {}
        for id in state.members:
            if id == view.me.id:
                continue
            if id not in view.peers:
                drop[id], self._lost_at = "its connection closed or fell silent", view.now
                continue
            report = self._report(id)
            if report.stage == "left":
                drop[id] = report.farewell
            elif report.fetching and not 0 < state.restored_at == state.round:
                drop[id] = "it fell too far behind, and is fetching the shared weights"
        return drop

    def _arrivals(self, state: State, staying: dict[Id, Island]) -> list[Island]:
        view = self._view
        admit = [] if view.me.id in state.members else [view.me]
        for id, peer in view.peers.items():
            if id in state.members or peer is view.own or not self._report(id).wants_to_join:
                continue
            if peer.island.name in state.evicted:
                continue
            present = [*staying.values(), *admit]
            if len(present) < MAX_ISLANDS and not any(peer.island.same_identity(other) for other in present):
                admit.append(peer.island)
        return admit

    def _idle(self, id: Id) -> bool:
        return self._view.peers[id].vitals.idle > self._view.rules.timeouts.idle

    def _all_done(self, state: State) -> bool:
        view = self._view
        finished = [id for id in state.trainers if self._report(id).stage == "finished"]
        if not finished or any(id not in finished and not self._idle(id) for id in state.trainers):
            return False
        joining = [p for id, p in view.peers.items() if id not in state.members and p.run in ("", state.run)]
        if joining:
            self.waiting = f"{listed(peer.island.name for peer in joining)} to finish joining"
            return False
        holders = [id for id, member in state.members.items() if not member.island.relays]
        digests = {(d.round, d.value) if (d := self._report(id).digest) else (-1, 0) for id in holders}
        agreed = len(digests) == 1 and min(digests)[0] == state.round
        return agreed and view.reached(self._lost_at + RETURN_GRACE)

    def _fault(self, state: State, id: Id) -> str | None:
        message = self._unusable.get(id)
        return message.reason if message and message.round == state.round + 1 else None

    def _round(self, state: State) -> Round | None:
        view, number = self._view, state.round + 1
        reports = {id: self._report(id) for id in state.trainers}
        offers = {id: r.offer for id, r in reports.items() if r.offer and r.offer.round == number}
        active = [
            id for id, r in reports.items() if r.stage in ("training", "leaving") and not self._idle(id)
        ]
        # An island that has stopped training hands its work to the others' rounds, rather than hurry them.
        if not offers or (active and not any(id in offers for id in active)):
            if any(report.stage != "training" for report in reports.values()) and active:
                self.waiting = f"{state.names(active)} to call finish()"
            return None
        for id, offer in offers.items():
            if offer.unfrozen:
                note: _Note = (id, "unfroze", f"{len(offer.unfrozen)} more tensors are merged from now on")
                return Round(
                    state.clock, (Contribution(id, 1),), notes=(note,), restore=True, unfrozen=offer.unfrozen
                )
        saved = [id for id, offer in offers.items() if offer.restore and not self._fault(state, id)]
        if self._opened is None or self._opened[0] != number:
            self._opened = (number, view.now)
        if saved:
            return self._restore(state, {id: offers[id] for id in saved}, active, self._opened[1])
        late = [id for id in reports if id not in offers and self._await(id, number, self._opened[1])]
        if late:
            self.waiting = f"the update of {state.names(late)}"
            return None
        return self._compose(state, offers, active)

    def _restore(
        self, state: State, offers: dict[Id, Offer], active: list[Id], opened: float
    ) -> Round | None:
        """Before the run goes back, islands that lag get a turn in which to load their own states."""
        view, newest = self._view, max(offers, key=lambda id: offers[id].loaded.order)
        offer, others = offers[newest], [id for id in active if id not in offers]
        lags = (self._patience(id) + view.rules.every * view.peers[id].vitals.step_seconds for id in others)
        if offer.loaded.length <= state.position.length and not view.reached(opened + max(lags, default=0)):
            self.waiting = f"{state.names(others)} to load a state too"
            return None
        note: _Note = (newest, "loaded", f"the run moves from step {state.clock} to step {offer.clock}")
        return Round(
            offer.clock, (Contribution(newest, 1),), notes=(note,), restore=True, loaded=offer.loaded
        )

    def _await(self, id: Id, number: int, opened: float) -> bool:
        view, peer = self._view, self._view.peers[id]
        if self._report(id).stage in ("finished", "left"):
            return False
        if view.rules.lockstep:
            return not self._idle(id)
        if view.reached(opened + CALL_AFTER) and peer.news("call", number):
            view.send(id, Call(number))
        if self._paused(id):
            return False
        misses, missed = self._late.get(id, (0, 0))
        if missed == number:
            return False
        patience = min(self._patience(id) * 2**misses, view.rules.timeouts.idle)
        if view.reached(opened + patience):
            self._late[id] = (min(misses + 1, 30), number)
            return False
        return True

    def _patience(self, id: Id) -> float:
        return PATIENCE + 2 * self._view.peers[id].vitals.step_seconds

    def _paused(self, id: Id) -> bool:
        """As while it evaluates. Time spent on a round does not count."""
        idle = self._view.peers[id].vitals.idle
        return self._report(id).stage == "training" and idle > self._patience(id) + BEAT

    def _compose(self, state: State, offers: dict[Id, Offer], active: list[Id]) -> Round:
        faults = {id: why for id in offers if (why := self._fault(state, id))}
        updates = {id: o for id, o in offers.items() if o.weight and not o.restore and id not in faults}
        if active or not all(offer.marked for offer in updates.values()):
            updates = {id: offer for id, offer in updates.items() if not offer.marked}
        # An island that is leaving cannot wait for another's update.
        partial = any(id not in updates for id in active)
        partial &= all(self._report(id).stage == "training" for id in updates)
        past, every = state.norms[state.next_fragment], self._view.rules.every
        verdict = screen(updates, past, every, partial, state.largest, state.next_outliers())
        done = {
            id: own
            for id, own in self._shares.work_in(state, updates).items()
            if id not in verdict.bad and id not in verdict.held
        }
        finishing = [id for id in state.trainers if self._report(id).stage in ("finishing", "finished")]
        # In lockstep no island lags, and the mean stays the published one.
        weights, idle_weight = self._shares.weigh(state, done, [] if self._view.rules.lockstep else finishing)
        clock = max([state.clock] + [offer.clock for offer in offers.values() if not offer.restore])
        merged, leader = {id: updates[id] for id in weights}, None
        if self._view.rules.may_lead:
            turn = (clock - state.clock) * len(state.norms)
            leader = self._lead.choose(merged, turn, clock, state.coordinator, finishing)
        if leader is not None:
            weights = {id: LEADING if id == leader else 1 for id in weights}
            idle_weight = 0 if leader in weights else LEADING
        work = tuple(Contribution(id, weight, updates[id].positions) for id, weight in weights.items())
        if verdict.bad and state.size == len(state.trainers) == 1:
            verdict.norm *= WILD  # With nobody to harm, a real change of scale must not lock it out.
        notes: list[_Note] = [(id, "reset", why) for id, why in (faults | verdict.bad).items()]
        notes += [(id, "clipped", why) for id, why in verdict.clipped.items()]
        said = {(event.island, event.reason) for event in state.events if event.kind == "warning"}
        warnings = [*verdict.doubted.items(), *self._symptoms.find(state, updates)]
        warnings += [] if leader is None else [(leader, LEADS)]
        notes += [(id, "warning", why) for id, why in warnings if (state.name(id), why) not in said]
        absent = {id: self._absence(id) for id in active if id not in offers} | verdict.held
        for id, why in absent.items():
            limit = MISSES * (len(state.norms) if id in verdict.held or self._paused(id) else 1)
            if state.round + 1 - state.last_round(id) == limit:
                notes.append((id, "left-out", why))
        schedule = state.schedule
        if self._view.rules.adapts and active:
            costs = {id: offer.costs for id, offer in updates.items() if id in active}
            schedule = self._fitter.fit(state, costs, self._view.now)
        plain = self._follows_outage(state, merged) or any(offer.exchanged for offer in merged.values())
        return Round(
            clock,
            work,
            verdict.norm,
            tuple(notes),
            last=not active,
            schedule=schedule,
            plain=plain,
            leader=leader,
            idle_weight=idle_weight,
            largest=verdict.largest,
            outliers=tuple(verdict.outliers.values()),
        )

    def _follows_outage(self, state: State, merged: dict[Id, Offer]) -> bool:
        """The outer rule is tuned to updates of the usual length, and overshoots with far longer ones."""
        fragment, usual = state.next_fragment, state.schedule.every or self._view.rules.every
        before = self._spans.get(fragment, usual)
        self._spans[fragment] = max((offer.steps for offer in merged.values()), default=before)
        return self._spans[fragment] > OUTAGE * max(usual, before)

    def _absence(self, id: Id) -> str:
        if self._paused(id):
            return f"it has taken no step for {self._view.peers[id].vitals.idle:.0f} s"
        return "its updates come too late, so rounds will now wait longer for them"
