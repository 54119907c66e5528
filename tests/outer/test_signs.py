import math

import pytest
import torch

from skerry.outer.signs import SAMPLE_ROWS, evenness, leanings, sample, unlikeness
from skerry.protocol.state import Signs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(64, 64), (64, 2048), (2048, 64), (1024, 1024)])
def test_a_few_rows_tell_orthogonalised_updates_from_those_with_strong_directions(shape):
    gradient = torch.randn(shape) + torch.randn(shape[0], 4) @ torch.randn(4, shape[1]) / 3
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    assert evenness(gradient[:SAMPLE_ROWS]) == -1
    assert evenness((left @ right)[:SAMPLE_ROWS]) == 1


@pytest.mark.parametrize("rows", [torch.zeros(32, 64), torch.ones(4, 64), torch.full((32, 64), math.nan)])
def test_rows_that_show_nothing_have_no_say(rows):
    assert evenness(rows) == 0


def leanings_of(updates, shares):
    sums = (updates * torch.tensor(shares)[:, None]).cumsum(0)
    return leanings([sample(one) for one in sums], shares)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.8, 0.2], [0.25] * 4])
def test_what_islands_repeat_apart_shows_unlike_data_and_what_they_repeat_together_does_not(shares):
    own, common = torch.randn(len(shares), 50_000), 3 * torch.randn(50_000)

    def vote(steady):
        return unlikeness(*(leanings_of(steady + torch.randn_like(own), shares) for _ in range(2)), 160)

    assert vote(common) in (-4, -1)  # Its cosine is chance, on either side of zero.
    assert vote(common + own) == 1


def test_islands_that_turn_back_are_more_plainly_alike_than_those_that_hardly_repeat_themselves():
    before, noise = torch.randn(2, 2, 50_000)
    assert [unlikeness(before, noise + share * before, 40) for share in (-0.1, 0.1, 0.2)] == [-4, -1, 1]


def test_a_lone_island_a_changed_run_and_a_tiny_tile_have_no_say():
    def of(islands, size=5000):
        return leanings_of(torch.randn(islands, size), [1 / islands] * islands)

    tiny = of(2, 100)
    assert [unlikeness(*pair, 160) for pair in [(of(1), of(1)), (of(2), of(3)), (tiny, tiny)]] == [0, 0, 0]


def test_a_doubtful_turn_does_not_undo_unlikeness_but_like_data_soon_does():
    def after(*votes):
        signs = Signs()
        for vote in votes:
            signs = signs.after(Signs(unlike=vote))
        return signs.unlike

    assert after(4, 4, -2, -2, -2, -2) > 0
    assert after(4, 4, *[-4] * 8) < 0 and after(*[-4] * 8, 4, 4, 4) > 0
