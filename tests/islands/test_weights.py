"""What a round does to a rank's weights, and what its merger makes of the bytes that it is given."""

from concurrent.futures import Future

import msgspec
import pytest
import torch
from hypothesis import given, settings
from torch import nn

from skerry import codec
from skerry.island.plan import Plan
from skerry.island.replica import Replica
from skerry.island.updates import read_step, write_step
from skerry.link import local
from skerry.link.payloads import TileData
from skerry.link.wire import Read
from skerry.outer.method import Method
from skerry.protocol.messages import Offer
from skerry.tensors.model import Model
from skerry.tensors.parts import Part
from skerry.tensors.ranks import Ranks
from tests.link.test_decoders import damaged

FACTS = local.Facts((1, 1), 1, 10, 2, 2, False)


def replica_of(module, every=10):
    model, ranks = Model(module), Ranks()
    return Replica(Plan.of_model(model, ranks, every, Method(), False), model, ranks)


def small_round():
    model = nn.Linear(20, 30, bias=False)
    replica = replica_of(model)
    model.weight.detach().add_(torch.linspace(-1, 1, 600).view(30, 20))
    encoded, _ = replica.shared.encode(0, 3).requests(Offer(1, 10, 10, 10, 0.0))
    return replica, bytes(encoded.piece.data)


REPLICA, PIECE = small_round()


def merge(*pieces):
    return REPLICA.merger.merge(local.Merge(FACTS, 0, [(1, [PIECE]), (1, list(pieces))]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_gains_the_step_and_loses_what_was_sent(dtype):
    torch.manual_seed(0)
    model = nn.Linear(700, 999, bias=False, dtype=dtype)
    weight, replica = model.weight.detach(), replica_of(model)
    assert weight.numel() > 2 * codec.part_size(weight)
    weight += torch.randn_like(weight)
    sent = replica.shared.encode(0, 3).codes
    step = codec.encode(torch.randn(weight.numel()), None, 3)
    expected = weight + (codec.decode(step) - codec.decode(*sent.values())[: weight.numel()]).view_as(weight)
    replica.work(local.Stepped(FACTS, TileData(0, memoryview(write_step(step)))))
    replica.advance(local.Step(1, 10, 2, True, False, False, False, False), sent)
    torch.testing.assert_close(
        weight.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.05
    )


class BusyDonor:
    """A joiner's link to an island at which a round commits after every read."""

    def __init__(self, model):
        self.replica, self.rounds, self.bytes = replica_of(model), [], 0
        self.commit()

    def commit(self):
        facts = local.Facts((1, 1), self.replica.round + 1, 10, 2, 2, False)
        codes = (codec.encode(torch.randn(tile.box.numel), None, 3) for tile in self.replica.plan.tiles)
        steps = [
            local.Stepped(facts, TileData(i, memoryview(write_step(code)))) for i, code in enumerate(codes)
        ]
        self.rounds.append((steps, local.Step(facts.round, 10, 2, False, False, False, False, False)))
        follow(self.replica, *self.rounds[-1])

    def read(self, _, key):
        (future := Future()).set_result(reply := self.replica.server.answer(Read(0, 0, key)))
        self.bytes += len(reply.data)
        self.commit()
        return future

    result = staticmethod(Future.result)


def follow(replica, steps, order):
    for step in steps:
        replica.work(step)
    replica.advance(order, {})
    return list(replica.report()())[-1].digest


def test_a_joiner_reads_each_byte_once_however_many_rounds_land_between_its_reads():
    theirs, own = (nn.Linear(600, 700) for _ in range(2))
    donor, joiner = BusyDonor(theirs), replica_of(own)
    own.weight.detach().add_(1)  # Its unmerged progress.
    assert joiner.fetch(local.Fetch(1, 1, 1, 1, 0, 0, False), donor, keep=1.0)
    assert len(donor.rounds) > 10 and donor.bytes < 6 * 601 * 700 + 2000
    joiner.adopt(local.Adopt("run", 1, 10, 2, False, False))
    digests = [follow(joiner, *round) for round in donor.rounds[1:]]
    assert digests[0] is None and digests[-1] == list(donor.replica.report()())[-1].digest
    torch.testing.assert_close(joiner.merger.momentum, donor.replica.merger.momentum, rtol=0, atol=0)
    torch.testing.assert_close(own.weight, theirs.weight + 1, rtol=0, atol=1e-4)


def test_a_save_holds_the_momentum_of_its_weights_round_though_later_rounds_are_queued():
    donor = BusyDonor(model := nn.Linear(30, 20))
    for _ in range(3):
        donor.commit()
    level, evaluating, saves = replica_of(model), replica_of(model), [Part(0), Part(0)]
    for steps, _ in donor.rounds:
        list(map(evaluating.work, steps))
    for steps, order in donor.rounds[:2]:
        follow(level, steps, order)
        follow(evaluating, [], order)
    level.put(saves[0])
    evaluating.put(saves[1])
    torch.testing.assert_close(saves[0].blocks, saves[1].blocks, rtol=0, atol=0)


def test_an_owner_whose_ranks_lag_merges_with_the_momentum_of_all_rounds():
    donor, lagging = BusyDonor(model := nn.Linear(20, 30, bias=False)), replica_of(model)
    list(map(lagging.work, donor.rounds[0][0]))
    for round in range(2, 6):
        donor.commit()
        list(map(lagging.work, donor.rounds[-1][0]))
        if round == 4:
            follow(lagging, [], donor.rounds[0][1])
        job = local.Merge(local.Facts((1, round), round + 1, 10**6, 2, 2, False), 0, [(1, [PIECE])] * 2)
        steps = [
            bytes(one.merger.merge(job).piece.data) for one in (donor.replica, lagging, replica_of(model))
        ]
        assert steps[0] == steps[1] != steps[2]


def test_frozen_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 2))
    replica = replica_of(model)
    assert sum(held.values.numel() for held in replica.shared.held.values()) == 602
    assert sum(map(torch.numel, replica.merger.momentum.values())) == 602


@pytest.mark.parametrize(("frozen", "longer"), [(8, True), (80, False)])
def test_adapters_of_a_larger_frozen_model_take_the_plain_mean(frozen, longer):
    model = nn.Sequential(nn.Linear(40, 40, bias=False), nn.Linear(40, frozen).requires_grad_(False))
    replica, update = replica_of(model, every=100), torch.randn(40, 40)
    model[0].weight.detach().add_(update)
    encoded, _ = replica.shared.encode(0, 3).requests(Offer(1, 10, 10, 10, 0.0))
    index = encoded.piece.tile
    replica.merger.momentum[index].copy_(update)
    facts = msgspec.structs.replace(FACTS, clock=100)
    merged = replica.merger.merge(local.Merge(facts, index, [(1, [encoded.piece.data])] * 2))
    length = codec.norm(read_step(replica.plan.tiles[index], merged.piece.data)) / update.norm()
    assert length > 1.2 if longer else length == pytest.approx(1, abs=0.01)


def test_islands_with_nothing_left_to_hand_in_count_as_updates_of_zero():
    def step(idle_weight):
        facts = msgspec.structs.replace(FACTS, last=True, idle_weight=idle_weight)
        merged = REPLICA.merger.merge(local.Merge(facts, 0, [(2, [PIECE])]))
        return codec.decode(read_step(REPLICA.plan.tiles[0], merged.piece.data))

    torch.testing.assert_close(step(idle_weight=6), step(idle_weight=0) / 4, rtol=0, atol=0.005)


@settings(max_examples=300, deadline=None)
@given(damaged(PIECE))
def test_a_damaged_piece_is_merged_or_blamed_on_its_island(piece):
    merged = merge(piece)
    assert merged.fault[0] == 1 if merged.fault else read_step(REPLICA.plan.tiles[0], merged.piece.data)


def test_updates_that_come_in_several_messages_merge_alike():
    def step(*jobs):
        *early, merged = map(small_round()[0].merger.merge, jobs)
        assert not any(early)
        return bytes(merged.piece.data)

    updates, scales = [(1, [PIECE]), (3, [PIECE]), (2, [PIECE])], {2: 0.1}
    apart = [local.Merge(FACTS, 0, [one], scales, place, 6, place < 2) for place, one in enumerate(updates)]
    assert (
        step(*apart) == step(local.Merge(FACTS, 0, updates, scales)) != step(local.Merge(FACTS, 0, updates))
    )


def test_an_update_must_cover_its_tile_exactly():
    outside = msgspec.msgpack.encode([[[1, 0], [30, 20]], *msgspec.msgpack.decode(PIECE)[1:]])
    assert merge(PIECE).fault is None
    assert "lacks values" in merge().fault[1]
    assert "no part of its tile" in merge(PIECE, PIECE).fault[1]
    assert "no part of its tile" in merge(outside).fault[1]
