from collections.abc import Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from skerry.sampler import Sampler


@dataclass(frozen=True)
class World:
    """This process's place in its island. Ranks on one host are consecutive."""

    device: torch.device
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    island: int
    """GLOBAL_RANK; 0 with no run; and a random number from 1000 up for an island that joins without one."""
    _islands: int | None = field(default=1, repr=False)

    def sampler(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0) -> "Sampler":
        """A DataLoader sampler that gives every rank of every island its own part of the dataset."""
        from skerry.sampler import Sampler

        return Sampler(
            len(dataset),
            rank=self.rank,
            size=self.size,
            island=self.island,
            islands=self._islands,
            shuffle=shuffle,
            seed=seed,
        )
