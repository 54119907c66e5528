from itertools import islice

import pytest
from torch.utils.data import DataLoader

import skerry
from skerry import sampler
from skerry.sampler import Sampler


@pytest.fixture(autouse=True)
def restart(monkeypatch):
    """Forgets all samplers, as a new process would."""

    def forget():
        monkeypatch.setattr(sampler, "_bookmarks", [])

    forget()
    return forget


def island(length, size, index=0, islands=1, **options):
    return [Sampler(length, rank=r, size=size, island=index, islands=islands, **options) for r in range(size)]


@pytest.mark.parametrize("length", [36, 41, 100])
def test_islands_of_any_size_and_their_ranks_share_nothing(length):
    sizes = [1, 3, 2]
    drawn = []
    for index, size in enumerate(sizes):
        ranks = island(length, size, index, len(sizes))
        lists = [list(rank) for rank in ranks]
        assert {len(indices) for indices in lists} == {len(rank) for rank in ranks} == {len(lists[0])}
        drawn += [i for indices in lists for i in indices]
    assert len(set(drawn)) == len(drawn) >= length - sum(size - 1 for size in sizes)


@pytest.mark.parametrize("islands", [2, None])
def test_joiners_take_their_own_order_of_everything(islands):
    first, second = (list(island(50, 1, index, islands)[0]) for index in (1000, 1001))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


def test_each_pass_is_shuffled_anew_and_set_epoch_repeats_one():
    [one] = island(50, 1)
    passes = [list(one) for _ in range(3)]
    assert len({tuple(order) for order in passes}) == 3
    one.set_epoch(1)
    assert list(one) == passes[1]
    assert list(island(50, 1, seed=1)[0]) != passes[0]


def test_without_shuffling_the_order_is_fixed_and_has_no_position():
    [one] = island(6, 1, 1, 2, shuffle=False)
    assert list(one) == list(one) == [1, 3, 5]
    assert sampler.positions() == []


def test_a_tiny_dataset_feeds_every_rank_and_an_empty_one_is_refused():
    assert [len(list(rank)) for rank in island(2, 4, 2, 3)] == [1] * 4
    with pytest.raises(skerry.SetupError, match="empty"):
        island(0, 1)


def stream(one, first_epoch):
    for epoch in range(first_epoch or 0, 100):
        if first_epoch is not None:
            one.set_epoch(epoch)
        yield from DataLoader(range(20), batch_size=4, sampler=one, collate_fn=list)


@pytest.mark.parametrize("seek_first", [False, True])
@pytest.mark.parametrize("first_epoch", [None, 0, 2])
@pytest.mark.parametrize("done", [10, 12])
def test_a_resumed_loop_goes_on_where_it_was(restart, seek_first, first_epoch, done):
    unbroken = stream(island(20, 1)[0], 0)
    list(islice(unbroken, done))
    positions = sampler.positions()
    assert positions == [4 * done]
    expected = list(islice(unbroken, 12))

    restart()
    if seek_first:
        sampler.seek(positions)
    [again] = island(20, 1)
    if not seek_first:
        sampler.seek(positions)
    assert sampler.positions() == positions
    assert list(islice(stream(again, first_epoch), 12)) == expected


def test_seek_moves_a_pass_that_has_begun():
    [one] = island(20, 1)
    order = list(one)
    one.set_epoch(0)
    begun = iter(one)
    next(begun)
    sampler.seek([15])
    assert list(begun) == order[15:]


def test_an_island_that_changes_size_repeats_nothing():
    before = island(60, 3, 1, 2)
    seen = [i for rank in before for i in islice(rank, 4)]
    for rank in island(60, 2, 1, 2):
        rank.load_state_dict(before[0].state_dict())
        seen += rank
    assert sorted(seen) == sorted(island(60, 1, 1, 2)[0])
