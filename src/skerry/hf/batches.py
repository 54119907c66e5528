"""Gives each island its own batches from Trainer's loader, which is seeded alike on all of them."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, Sampler, SequentialSampler

from skerry.world import World


class _IslandOrder(Sampler[int]):
    """Draws from this island's parts of the dataset, but as long as the sampler that it replaces: Trainer
    has already planned its steps. Every rank draws the same order, which accelerate deals out."""

    def __init__(self, world: World, replaced: RandomSampler, seed: int) -> None:
        self._length = len(replaced)
        order = dataclasses.replace(world, rank=0, size=1).sampler(replaced.data_source, seed=seed)
        self._stream = itertools.chain.from_iterable(itertools.repeat(order))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._stream, self._length)


def separate(loader: Any, world: World, seed: int) -> bool:
    """Changes the loader's sampler in place. False if it has no random order that could be changed."""
    batches = getattr(loader, "base_dataloader", loader).batch_sampler
    while hasattr(batches, "batch_sampler"):  # accelerate's wrappers.
        batches = batches.batch_sampler
    if not isinstance(batches, BatchSampler) or isinstance(batches.sampler, SequentialSampler):
        return False
    if isinstance(batches.sampler, RandomSampler):
        batches.sampler = _IslandOrder(world, batches.sampler, seed)
    elif hasattr(batches.sampler, "generator"):  # Grouped by length, or weighted.
        batches.sampler.generator = torch.Generator().manual_seed(hash((seed, world.island)) % 2**63)
    else:
        return False
    return True
