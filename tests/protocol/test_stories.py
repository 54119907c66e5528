"""Short scripts, and what the run says of them."""

import math

import pytest
from msgspec.structs import replace

from skerry.protocol.messages import Offer
from skerry.protocol.screening import screen
from skerry.protocol.shares import Lead
from skerry.protocol.state import Command, Contribution, Entry, Island, Round, advance, found
from tests.protocol.simulator import World


def running(islands, open_sites):
    world = World(0, islands, open_sites)
    world.latency = 0.01
    wait(world, 6)
    assert all(len(toy.state.members) == islands and toy.state.round for toy in world.living())
    world.transcript.clear()
    return world


def wait(world, seconds):
    until = world.now + seconds
    world.run(lambda: world.now >= until, seconds + 1)


def story(world):
    """The transcript, with each run of like rounds as one line."""
    told = []
    for line in world.transcript:
        line = f"rounds of {line.partition(': ')[2]}" if "commits round" in line else line
        told += [line] * (line not in told[-1:])
    return told


def test_another_reachable_island_takes_over():
    world = running(3, open_sites=[2])
    world.crash(0)
    wait(world, 10)
    assert story(world) == [
        "! i0 dies",
        "i0 left: its connection closed or fell silent",
        "i2 coordinator: took over from i0",
        "rounds of i1 i2",
    ]


def test_a_star_commits_nothing_until_every_site_is_heard():
    world = running(3, open_sites=[])
    world.isolate({2})
    world.restart(0)
    wait(world, 60)
    assert story(world)[1:] == ["! i0 dies"]
    assert "i2 to come back, or be restarted" in world.sites[1].node.waiting()
    world.heal()
    world.settle()
    assert "i0 coordinator: took over from i0" in story(world)


def test_a_stars_coordinator_outlives_all_the_others():
    world = running(4, open_sites=[])
    for site in (1, 2, 3):
        world.crash(site)
    wait(world, 10)
    assert story(world)[-1] == "rounds of i0"


def test_of_two_equal_halves_the_coordinators_goes_on():
    world = running(4, open_sites=[1, 2, 3])
    world.isolate({2, 3})
    stuck = world.sites[2].node.state.index
    wait(world, 100)
    assert story(world)[-1] == "rounds of i0 i1"
    assert world.sites[2].node.state.index == world.sites[3].node.state.index == stuck
    world.heal()
    world.settle()


def test_an_island_that_alone_loses_the_coordinator_cannot_unseat_it():
    world = running(3, open_sites=[1, 2])
    world.partition({(0, 2)})
    wait(world, 30)
    assert story(world)[-1] == "rounds of i0 i1"
    assert not any("took over" in line for line in story(world))


def test_islands_that_cannot_reach_each_other_stop_owning():
    world = running(3, open_sites=[1, 2])
    assert len(world.sites[0].state.owners) == 3
    world.partition({(1, 2)})
    wait(world, 10)
    assert world.sites[0].state.owners == (world.sites[0].id,)
    assert story(world)[-1] == "rounds of i0 i1 i2"


def test_an_island_that_encodes_slowly_is_named_and_then_waited_for():
    world = running(2, open_sites=[])
    slow = world.sites[1]
    slow.encoding = 20.0
    wait(world, 150)
    assert "i1 left-out: its updates come too late, so rounds will now wait longer for them" in story(world)
    assert story(world)[-1] == "rounds of i0 i1"
    assert min(slow.merged) > slow.steps - 60


def test_updates_made_over_an_outage_take_the_plain_mean_and_later_ones_do_not():
    world = World(0, 3, (), hub=True)
    wait(world, 20)
    world.isolate({0})
    wait(world, 60)
    before = {key for entries in world.chosen.values() for key in entries}
    world.heal()
    wait(world, 20)
    entries = [entry for own in world.chosen.values() for key, entry in own.items() if key not in before]
    plain = [entry.round.plain for entry in entries if entry.round and entry.round.work]
    assert plain[:3] == [False, True, True] and not any(plain[-4:])  # The first was offered before it.


def test_the_last_to_finish_counts_no_more_than_usual():
    world = running(2, open_sites=[])
    early, late = world.living()
    wait(world, 10)
    before = set(world.chosen)
    early.stop("finishing")
    late.steps += 100
    late.stop("finishing")
    world.run(lambda: late.state.closed, 60)
    entries = [entry for key in world.chosen.keys() - before for entry in world.chosen[key].values()]
    shares = [
        work.weight / (entry.round.idle_weight + sum(one.weight for one in entry.round.work))
        for entry in entries
        for work in (entry.round.work if entry.round else ())
        if work.island == late.id
    ]
    assert 1 / 3 <= max(shares) <= 2 / 3
    assert late.merged == [late.steps] * 2


@pytest.mark.parametrize(
    ("islands", "site", "knows"), [(5, 0, False), (3, 2, False), (2, 0, True), (2, 1, True), (2, 1, False)]
)
def test_the_damaged_island_is_the_one_that_is_repaired(islands, site, knows):
    """A majority outvotes even the coordinator. Of two, the one whose own hashes show damage gives way."""
    world = running(islands, open_sites=[])
    victim, witness = world.sites[site], world.sites[site - 1]
    victim.checksum, victim.damaged = victim.checksum + 1, knows
    witness.adopt = lambda _: pytest.fail("a healthy island fetched the weights")
    wait(world, 15)
    repairs = [line for line in story(world) if "repaired:" in line]
    assert repairs == [f"i{site} repaired: its shared weights had the wrong hash"]
    world.settle()


@pytest.mark.parametrize("site", [0, 2])
def test_all_fetch_a_restored_state_and_nobody_is_dropped_for_it(site):
    world = running(3, open_sites=[])
    world.sites[site].restoring = 1000
    world.run(lambda: all(toy.state.clock >= 1000 and toy.checksum == 1000 for toy in world.living()))
    wait(world, 10)
    assert not [line for line in story(world) if "left" in line or "repaired" in line]
    assert story(world)[-1] == "rounds of i0 i1 i2"


def test_an_island_whose_ranks_take_no_rounds_steps_out_and_comes_back():
    world = running(3, open_sites=[1, 2])
    world.sites[2].tell(overfull=True)
    wait(world, 10)
    assert story(world)[-1] == "rounds of i0 i1"
    world.sites[2].tell(overfull=False)
    world.settle()


def offers(*updates, **more):
    return {id: Offer(1, 10, steps, steps, norm, **more) for id, (steps, norm) in enumerate(updates)}


@pytest.mark.parametrize(
    ("updates", "past", "left_out"),
    [
        ([(10, 1.0), (10, 1.3), (10, math.nan)], 0, [2]),
        ([(10, 1.0), (10, math.inf)], 0, [1]),
        ([(10, 1.0), (10, 500.0)], 0, [1]),
        ([(10, 1.0), (10, 30.0)], 1, [1]),
        ([(10, 1.0), (10, 400.0), (10, 500.0)], 1, [1, 2]),
        ([(1, 0.1), (100, 5.0)], 0, []),  # More steps.
        ([(10, 50.0), (10, 60.0)], 1, []),  # Everyone's learning rate rose.
        ([(10, 0.0), (10, 1.0)], 0, []),
        ([(10, 20.0)], 1, []),
        ([(10, 2000.0)], 1, [0]),
    ],
)
def test_screening(updates, past, left_out):
    assert sorted(screen(offers(*updates), past, 10, partial=False).bad) == left_out


@pytest.mark.parametrize(("norm", "past"), [(1.0, 0), (20.0, 1), (2000.0, 1)])
def test_an_update_that_nothing_vouches_for_is_not_merged_and_moves_no_limit(norm, past):
    verdict = screen(offers((10, norm)), past, 10, partial=True)
    assert ([*verdict.bad, *verdict.held], verdict.norm) == ([0], past)


def test_an_island_that_is_alone_for_a_while_cannot_raise_the_limit_step_by_step():
    verdict = screen(offers((10, 9.0)), 1, 10, partial=True)
    assert (verdict.bad, verdict.held, verdict.norm) == ({}, {}, 1)


@pytest.mark.parametrize("small", [1 / 30, 1 / 3000])
def test_an_island_that_barely_learns_does_not_have_the_other_reset(small):
    first = screen(offers((10, small), (10, 1.0), weights=5.0), 0, 10, partial=False)
    assert (first.bad, list(first.doubted), first.norm) == ({}, [1], 1)
    assert not screen(offers((10, small), (10, 1.0)), first.norm, 10, partial=False).bad


@pytest.mark.parametrize(
    ("updates", "clock", "more", "leader"),
    [
        ([(100, 2.0), (100, 2.0)], 100, {}, 0),
        ([(100, 2.0), (130, 2.0)], 130, {}, 1),  # It has done more.
        ([(100, 0.1), (100, 0.1)], 100, {}, None),  # A fine-tune.
        ([(45, 2.0), (45, 2.0)], 45, {}, None),
        ([(45, 8.0), (45, 8.0)], 45, {}, 0),
        ([(100, 2.0), (100, 2.0)], 200, {}, None),
        ([(100, 7.0), (100, 7.0)], 200, {}, 0),
        ([(100, 70.0), (100, 70.0)], 400, {}, None),
        ([(10, 2.0), (900, 2.0)], 1000, {}, None),  # One was cut off.
        ([(64, 2.0), (64, 2.0)], 64, {"exchanged": True}, None),
    ],
)
def test_one_island_leads_only_where_all_are_remade_in_the_long_turns_of_a_young_run(
    updates, clock, more, leader
):
    assert Lead().choose(offers(*updates, weights=1.0, **more), 0, clock, 0, ()) == leader


def test_a_lead_lasts_through_the_last_turn_but_not_while_another_island_trains_on():
    lead, rest = Lead(), {1: Offer(1, 100, 5, 5, 0.1, weights=1.0)}
    assert lead.choose(offers((100, 2.0), (100, 2.0), weights=1.0), 0, 100, 0, ()) == 0
    assert [lead.choose(rest, 0, clock, 0, [0]) for clock in (100, 110, 200)] == [0, 0, None]


def fates(sizes, others, usual=1e-4):
    """What becomes of island 0's updates, which add to what it has kept. The weights have the norm 10."""
    state = found(island := Island(0, "i0"), island, 2, 1)
    state, kept, steps, seen = replace(state, norms=(usual,)), 0.0, 0, ""
    for size in sizes:
        kept, steps = kept + size, steps + 10
        given = offers((steps, kept), *[(10, usual)] * others, weights=10.0)
        given = {id: replace(offer, round=state.round + 1) for id, offer in given.items()}
        verdict = screen(given, state.norms[0], 10, False, state.largest, state.next_outliers())
        work = tuple(Contribution(id, 1) for id in given if id not in verdict.bad)
        notes = tuple((id, "reset", why) for id, why in verdict.bad.items())
        round = Round(0, work, verdict.norm, notes, outliers=tuple(verdict.outliers.values()))
        state = advance(state, Entry(0, (0, 0), (0, 0), round))[0]
        seen += "r" if verdict.bad else "c" if verdict.clipped else "w"
        if verdict.clipped:
            assert kept * state.last_scale(0) == pytest.approx(usual * steps / 10)
        kept, steps = (kept * (1 - state.last_scale(0)), steps) if verdict.clipped else (0.0, 0)
    return seen


@pytest.mark.parametrize("others", [0, 1, 5])
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([1] * 5, "cwwww"),  # Clipped, and then whole.
        ([0.1, 1, 1, 1], "ccww"),  # The change came late in a turn.
        ([0.02, 1, 3, 5, 7, 9], "ccccww"),  # A learning rate warms up anew.
        ([1, -0.9998, 1e-4, 1], "cwwc"),  # A spike that died down vouches for no later one.
        ([0.02 * 3**turn for turn in range(6)] + [1], "cccccrc"),
        ([100] * 5, "rrrrr"),
    ],
)
def test_a_steady_new_size_gets_in_and_one_that_keeps_growing_does_not(sizes, expected, others):
    assert fates(sizes, others) == expected


def test_buffers_are_screened_against_the_other_islands():
    honest, wild = (Offer(1, 10, 10, 10, 1.0, growth=growth) for growth in (1e6, 1e30))
    assert not screen({0: honest, 1: honest}, 1, 10, partial=False).bad
    assert list(screen({0: honest, 1: wild}, 1, 10, partial=False).bad) == [1]
    assert list(screen({1: wild}, 1, 10, partial=False).bad) == [1]
    for offer, reset_again in [(honest, []), (wild, [1])]:
        both = {0: replace(offer, growth=1), 1: offer}
        first = screen(both, 1, 10, partial=False)
        assert list(first.bad) == [1]
        assert list(screen(both, 1, 10, partial=False, earlier=first.outliers).bad) == reset_again


@pytest.mark.parametrize("folders", [True, False])
def test_restarted_voters_wait_for_a_joiner_that_holds_their_rounds(folders):
    """i3 joins and follows i0's rounds while i1 and i2 are cut off. They return to a restarted i0."""
    world = World(0, 4, (), founders=3)
    world.latency, world.disks = 0.01, dict.fromkeys(range(4 * folders), ())
    wait(world, 6)
    world.isolate({1, 2})
    world.restart(3)
    wait(world, 10)
    held = world.sites[3].node.state
    world.heal()
    world.isolate({3})
    world.restart(0)
    wait(world, 20)
    assert world.overruled != folders
    if folders:
        assert world.sites[0].node.waiting().startswith("i0, i3 to come back")
        world.heal()
        world.settle()
        assert world._descends(world.sites[1].state.key, held.key)


def relayed():
    world = World(0, 3, (), relay=True)
    world.latency = 0.01
    wait(world, 6)
    assert set(world.sites[0].state.owners) == {toy.id for toy in world.sites[1:]}
    return world


@pytest.mark.parametrize("site", [1, 2])
def test_under_a_relay_either_island_outlives_the_other(site):
    world = relayed()
    world.crash(site)
    wait(world, 10)
    assert story(world)[-1] == f"rounds of i{3 - site}" and not world.incomplete


def test_an_island_goes_on_from_its_own_weights_if_only_the_relay_knows_of_newer_ones():
    world = relayed()
    world.isolate({2})
    wait(world, 10)
    world.crash(1)
    world.heal()
    wait(world, 30)
    assert story(world)[-1] == "rounds of i2" and world.incomplete


def test_an_eviction_vouches_for_an_island_that_a_restarted_coordinator_waits_for():
    world = running(3, open_sites=[])
    world.crash(2)
    world.restart(0)
    wait(world, 20)
    assert world.sites[0].node.absent() == ["i0", "i2"]
    world.sites[0].node.command(Command(1, "evict", "i2"))
    wait(world, 20)
    assert story(world)[-1] == "rounds of i0 i1" and world.sites[1].state.evicted == ("i2",)
