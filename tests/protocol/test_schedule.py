"""The coordinator's choices, against a model of a link."""

import itertools
import random

import pytest
from msgspec.structs import replace

from skerry.protocol.messages import Costs
from skerry.protocol.pairing import Go, Pairing, Ready, Taker
from skerry.protocol.schedule import BITS, FINE_BITS, SHORTEST, Fitter, copies_sent, starting
from skerry.protocol.state import Island, Member, State


class Run:
    def __init__(self, values, step=0.1, islands=2, owners=2, limit=0.0, **costs):
        ids = range(1, islands + 1)
        members = {id: Member(Island(id, f"i{id}", max_rate=limit * (id == 1))) for id in ids}
        self.state = State("run", (0, 0), islands, members, 1, tuple(ids[:owners]), 0, (0.0,) * 4)
        self.costs = Costs(step, values=values, **costs)
        self.fitter, self.now, self.noise = Fitter(), 0.0, random.Random(0)

    def rounds(self, count, rate, latency=0.01):
        """The schedules that follow, where every measurement is off by up to a fifth."""
        seen = []
        for _ in range(count):
            state, step = self.state, self.costs.step * self.noise.uniform(0.97, 1.03)
            old = state.schedule if state.schedule.every else starting(2)
            offered = dict.fromkeys(state.members, replace(self.costs, step=step))
            seen.append(self.fitter.fit(state, offered, self.now))
            trip = (latency + self.costs.values * old.bits / 4 / rate) * self.noise.uniform(0.8, 1.2)
            steps = max(old.every // 4, round(trip / step))
            self.state = replace(state, round=state.round + 1, clock=state.clock + steps, schedule=seen[-1])
            self.fitter.watch(self.state, self.now + trip)
            self.now += steps * step
        return seen


def changes(schedules):
    return sum(replace(a, rate=0) != replace(b, rate=0) for a, b in itertools.pairwise(schedules))


@pytest.mark.parametrize("latency", [0.01, 0.3, 0.7])
@pytest.mark.parametrize("rate", [0.3e6, 0.7e6, 1e6, 1.5e6, 3e6, 1e7, 1e9])
def test_rounds_are_as_short_as_the_link_hides_and_do_not_flap(rate, latency):
    run = Run(10**6)
    run.rounds(30, rate, latency)
    seen = run.rounds(200, rate, latency)
    needed = (4 * latency + 10**6 * seen[-1].bits / rate) / 0.1
    assert changes(seen) <= 1
    assert 0.9 * needed <= seen[-1].every <= max(SHORTEST * 1.5, 2 * needed)


def test_they_follow_a_link_that_changes_and_spend_a_spare_one_on_bits():
    run = Run(10**6)
    fast, slow, again = (run.rounds(30, rate)[-1] for rate in (1e8, 3e5, 1e8))
    assert (fast.every, fast.bits, slow.bits, again.bits) == (SHORTEST, FINE_BITS, BITS, FINE_BITS)
    assert slow.every > 60 and again.every <= 12


def test_a_load_that_comes_and_goes_is_not_followed_for_long():
    run = Run(10**6)
    seen = [one for rate in (1e8, 1e6) * 20 for one in run.rounds(25, rate)]
    assert changes(seen[:100]) > 3 > changes(seen[100:])


def test_a_busy_processor_lengthens_them_once_the_run_has_begun():
    run = Run(10**6, round=0.06)
    assert run.rounds(12, 1e9)[-1].every == SHORTEST
    assert 48 <= run.rounds(100, 1e9)[-1].every <= 60


@pytest.mark.parametrize(("islands", "owners"), [(2, 2), (4, 1), (8, 8)])
@pytest.mark.parametrize(("limit", "most"), [(0, 100e6), (2e6, 2e6)])
def test_a_site_keeps_to_the_usual_rate_or_to_its_own(islands, owners, limit, most):
    run = Run(5 * 10**7, islands=islands, owners=owners, limit=limit, exchanges=1)
    rates = [one.rate * copies_sent(run.state, 1) for one in run.rounds(60, 1e11)]
    assert most / 2 < rates[-1] and max(rates) <= most


def test_only_a_firm_limit_makes_rounds_longer_than_the_longest():
    assert Run(10**10).rounds(20, 1e12)[-1].every == 160
    assert Run(10**10, limit=1e8).rounds(20, 1e12)[-1].every > 2000


def test_gradients_are_tried_where_they_are_quick_and_ever_more_seldom_after_they_failed():
    assert not Run(10**6, step=1.0).rounds(20, 1e8)[-1].gradients
    assert not Run(10**6, step=1.0, exchanges=1).rounds(20, 1e6)[-1].gradients
    run, tried = Run(10**6, step=1.0, exchanges=1), []
    while len(tried) < 4:
        exchanging = run.rounds(1, 1e8)[-1].gradients
        tried += [run.state.clock] * exchanging
        run.costs = replace(run.costs, exchanges=int(not exchanging))
        assert run.state.clock < 10_000
    gaps = [later - earlier for earlier, later in itertools.pairwise(tried)]
    assert tried[0] <= SHORTEST and gaps[2] > 3 * gaps[1] > 9 * gaps[0]


def test_a_try_that_took_long_is_not_repeated_soon():
    run = Run(10**6, step=1.0, exchanges=1)
    assert run.rounds(2, 1e8)[-1].gradients
    run.now, run.costs = run.now + 30, replace(run.costs, exchanges=0)
    run.rounds(1, 1e8)
    run.costs = replace(run.costs, exchanges=1)
    assert not any(one.gradients for one in run.rounds(2000, 1e8))


def decide(pairing, now=0.0, exact=None):
    return list(pairing.decide({1, 2, 3}, 0, now, exact))


@pytest.mark.parametrize(("exact", "waits"), [(None, 2), (600, 600)])
def test_a_mean_waits_for_an_island_until_its_deadline_and_only_once(exact, waits):
    pairing = Pairing()
    pairing.expect([1, 2, 3])
    for serial, now in ((1, waits), (2, waits + 0.1)):
        for id in (1, 2):
            pairing.hear(id, Ready(serial, at=(serial, 1), ranks=id, norm=id))
        if serial == 1:
            assert not decide(pairing, 0, exact) + decide(pairing, waits - 0.1, exact)
            assert pairing.missing == {3}
        [go] = decide(pairing, now, exact)
        assert go == Go(serial, (Taker(1, serial, 1), Taker(2, serial, 2)))
        pairing.settle(go)


@pytest.mark.parametrize("norm", [float("nan"), float("inf"), 1e6])
def test_a_wild_gradient_counts_for_nothing(norm):
    pairing = Pairing()
    for id, own in enumerate((1.0, 1.1, norm), 1):
        pairing.hear(id, Ready(1, ranks=1, tokens=10 * id, norm=own))
    assert [share.weight for share in decide(pairing)[0].takers] == [10, 20, 0]
