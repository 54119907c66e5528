"""One rank's part in rounds, with its real shared weights, merger and side thread, and no link."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch

from skerry import codec
from skerry.island.replica import Replica
from skerry.island.updates import PackedPiece, write_step
from skerry.link import local
from skerry.link.payloads import TileData
from skerry.protocol.messages import Offer
from skerry.tensors.ranks import Ranks


class Rank:
    """Its island owns every tile, and merges two updates. Noise stands in for what other ranks would send."""

    def __init__(self, plan, model, offload=None):
        self.replica = Replica(plan, model, Ranks(), offload)
        self._side = ThreadPoolExecutor(1, initializer=self.replica.enter)
        self._aside(self.replica.report())
        for momentum in self.replica.merger.momentum.values():
            momentum.fill_(1e-3)  # Without any, nothing would be flattened.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._side.shutdown()

    def round(self):
        replica, round = self.replica, self.replica.round + 1
        fragment = (round - 1) % replica.plan.run_spec.fragments
        update = replica.shared.encode(fragment, replica.plan.among(2).bits)
        self._aside(lambda: self._merge(update, round, fragment))
        replica.advance(local.Step(round, 10**6, 2, True, False, False, False, False), update.codes)
        return self._aside(replica.report())[-1].digest

    def _aside(self, requests):
        return self._side.submit(lambda: list(requests())).result(600)

    def _merge(self, update, round, fragment):
        *sent, _ = update.requests(Offer(round, 0, 1, 1, 0.0))
        own, facts = (
            {one.piece.tile: one.piece for one in sent},
            local.Facts((0, round), round, 10**6, 2, 2, False),
        )
        for index, tile in enumerate(self.replica.plan.tiles):
            if tile.fragment != fragment or not (index in own or index in self.replica.merger.momentum):
                continue
            if tile.merger != 0:
                step = TileData(index, memoryview(write_step(_noise(tile))))
            else:
                whole = own[index].data if tile.holders == (0,) else _update(tile)
                step = self.replica.work(local.Merge(facts, index, [(1, [whole])] * 2)).piece
            self.replica.work(local.Stepped(facts, step))
            yield step


def _noise(tile):
    return codec.encode(torch.randn(tile.box.numel) / 1000, None, 2.1)


def _update(tile):
    return msgspec.msgpack.encode(PackedPiece(None, 1.0, memoryview(codec.pack(_noise(tile)))))
