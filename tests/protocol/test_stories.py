"""Short scripts, and what the run says of them."""

import math

import pytest

from skerry.protocol.messages import Offer
from skerry.protocol.screening import screen
from tests.protocol.simulator import World


def running(islands, open_seats):
    world = World(0, islands, open_seats)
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
    world = running(3, open_seats=[2])
    world.crash(0)
    wait(world, 10)
    assert story(world) == [
        "! i0 dies",
        "i0 left: its connection closed or fell silent",
        "i2 coordinator: took over from i0",
        "rounds of i1 i2",
    ]


def test_a_star_commits_nothing_until_every_seat_is_heard():
    world = running(3, open_seats=[])
    world.isolate({2})
    world.restart(0)
    wait(world, 60)
    assert story(world)[1:] == ["! i0 dies"]
    assert "i2 to come back or be restarted" in world.seats[1].node.waiting()
    world.heal()
    world.settle()
    assert "i0 coordinator: took over from i0" in story(world)


def test_a_stars_coordinator_outlives_all_the_others():
    world = running(4, open_seats=[])
    for seat in (1, 2, 3):
        world.crash(seat)
    wait(world, 10)
    assert story(world)[-1] == "rounds of i0"


def test_of_two_equal_halves_the_coordinators_goes_on():
    world = running(4, open_seats=[1, 2, 3])
    world.isolate({2, 3})
    stuck = world.seats[2].node.state.index
    wait(world, 100)
    assert story(world)[-1] == "rounds of i0 i1"
    assert world.seats[2].node.state.index == world.seats[3].node.state.index == stuck
    world.heal()
    world.settle()


def test_an_island_that_alone_loses_the_coordinator_cannot_unseat_it():
    world = running(3, open_seats=[1, 2])
    world.partition({(0, 2)})
    wait(world, 30)
    assert story(world)[-1] == "rounds of i0 i1"
    assert not any("took over" in line for line in story(world))


def test_islands_that_cannot_reach_each_other_stop_owning():
    world = running(3, open_seats=[1, 2])
    assert len(world.seats[0].state.owners) == 3
    world.partition({(1, 2)})
    wait(world, 10)
    assert world.seats[0].state.owners == (world.seats[0].id,)
    assert story(world)[-1] == "rounds of i0 i1 i2"


@pytest.mark.parametrize(
    ("updates", "past", "left_out"),
    [
        ([(10, 1.0), (10, 1.3), (10, math.nan)], 0, [2]),
        ([(10, 1.0), (10, math.inf)], 0, [1]),
        ([(10, 1.0), (10, 500.0)], 0, [1]),
        ([(10, 1.0), (10, 400.0), (10, 500.0)], 1, [1, 2]),
        ([(1, 0.1), (100, 5.0)], 0, []),  # More steps.
        ([(10, 50.0), (10, 60.0)], 1, []),  # Everyone's learning rate rose.
        ([(10, 0.0), (10, 1.0)], 0, []),
        ([(10, 20.0)], 1, []),
        ([(10, 2000.0)], 1, [0]),
    ],
)
def test_screening(updates, past, left_out):
    offers = {id: Offer(1, 10, steps, steps, norm) for id, (steps, norm) in enumerate(updates)}
    assert sorted(screen(offers, past)[0]) == left_out
