import contextlib
from unittest import mock

import pytest

from skerry.protocol import arrivals, node, planner, position, state, voting
from skerry.protocol.messages import Promise
from tests.protocol import simulator


@pytest.mark.timeout(900)
def test_two_thousand_schedules():
    totals = simulator.main(2000)
    assert totals["most islands"] == 64
    assert totals["takeovers"] > 500 and totals["clips"] > 100
    assert totals["resumed"] == 400 and totals["abandoned"] > 50


@pytest.mark.parametrize("schedule", [5599, 18705, 56428, 77012, 81138, 88260])
def test_rare_schedules(schedule):
    """A joiner's long backlog, and histories that fork after their voters die."""
    assert all(toy.state.closed for toy in simulator.simulate(schedule).living())


@pytest.mark.parametrize("schedule", [104526])
def test_rare_schedules_of_resuming(schedule):
    """A dead island's late message must not keep the run from going back."""
    assert all(toy.state.closed for toy in simulator.simulate_resuming(schedule).living())


def _a_minority_decides(monkeypatch):
    monkeypatch.setattr(
        state.State, "decides", lambda self, voters: 3 * len(list(voters)) >= len(self.members)
    )


def _a_successor_ignores_accepted_entries(monkeypatch):
    vote = voting.Proposer.vote

    def forgetful(self, peer, message):
        vote(
            self, peer, Promise(message.index, message.ballot, None) if type(message) is Promise else message
        )

    monkeypatch.setattr(voting.Proposer, "vote", forgetful)


def _a_dropped_island_forgets_its_last_round(monkeypatch):
    monkeypatch.setattr(state, "MAX_DEPARTED", -(10**6))


def _a_round_is_not_retried_when_an_owner_dies(monkeypatch):
    plan = planner.Planner.next
    monkeypatch.setattr(
        planner.Planner, "next", lambda self, s, e: None if e and e.round else plan(self, s, e)
    )


def _patience_never_grows(monkeypatch):
    wait = planner.Planner._await
    monkeypatch.setattr(
        planner.Planner, "_await", lambda self, *rest: self._late.clear() or wait(self, *rest)
    )


def _the_highest_step_count_is_the_newest(monkeypatch):
    first = arrivals.first_weights
    monkeypatch.setattr(
        arrivals,
        "first_weights",
        lambda view: first(view) and max(arrivals.trainers(view), key=lambda i: i.resumed),
    )


def _restarted_islands_join_a_stale_run(monkeypatch):
    monkeypatch.setattr(position.Position, "supersedes", lambda self, other: False)


def _an_island_never_leaves_its_run_for_the_next(monkeypatch):
    monkeypatch.setattr(node.Node, "met", lambda *_: None)


def _a_history_that_is_passed_over_stays_the_longer(monkeypatch):
    monkeypatch.setattr(position.Position, "past", lambda self, length: self)


def _a_coordinator_brings_deleted_weights_back(monkeypatch):
    monkeypatch.setattr(arrivals, "going_back", lambda view: [])


def _a_vote_does_not_wait_for_the_tiles(monkeypatch):
    parts = voting.Transfers.parts

    def hasty(self, state, proposal):
        held = [peer.part.data for peer in self._view.peers.values() if peer.part]
        with contextlib.ExitStack() as stack:
            for tiles in held:
                stack.enter_context(mock.patch.object(tiles, "complete", True))
            return parts(self, state, proposal)

    monkeypatch.setattr(voting.Transfers, "parts", hasty)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_a_minority_decides, "two entries"),
        (_a_successor_ignores_accepted_entries, "two entries"),
        (_a_dropped_island_forgets_its_last_round, "lost or merged twice"),
        (_a_round_is_not_retried_when_an_owner_dies, "no progress"),
        (_patience_never_grows, "left out of every round|no progress"),
        (_a_vote_does_not_wait_for_the_tiles, "before all of it had arrived"),
    ],
)
def test_planted_bugs_are_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(1900):
            simulator.simulate(seed)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_the_highest_step_count_is_the_newest, "saved work was lost"),
        (_restarted_islands_join_a_stale_run, "saved work was lost|no progress"),
        (_an_island_never_leaves_its_run_for_the_next, "no progress"),
        (_a_history_that_is_passed_over_stays_the_longer, "an old experiment was resumed"),
        (_a_coordinator_brings_deleted_weights_back, "going back was undone"),
    ],
)
def test_planted_bugs_in_resuming_are_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        all(map(simulator.simulate_resuming, range(400)))
