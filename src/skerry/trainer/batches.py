"""Which tokens a rank reads at each step.

A batch follows from (seed, island, step) alone, and each rank takes its own rows of it. So no two islands
or ranks share a batch, an island that restarts or joins late repeats nothing, and a checkpoint needs no
position in the data.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

import skerry
from skerry.trainer.corpus import Span
from skerry.trainer.job import Job
from skerry.trainer.tokenizers import Tokens

IGNORED = -100
"""The target of a padding position; torch's cross_entropy leaves it out."""

Batch = tuple[Tensor, Tensor]
"""Inputs and targets."""


class Batches(contextlib.ExitStack):
    def __init__(self, job: Job, world: skerry.World) -> None:
        super().__init__()
        config = job.config
        self._job, self._world = job, world
        # The DDP baseline reads just what that many islands would have read.
        self._islands = range(config.islands) if config.sync == "ddp" else [world.island]
        self._rows = math.ceil(config.batch * len(self._islands) / world.size)
        self._micro = min(self._rows, config.micro_batch or self._rows)
        self.sequences = self._rows * world.size
        """In a step of the whole island: `batch`, rounded up so that all ranks have equal work."""
        self._train, self._val = self._open(job.corpus.train), self._open(job.corpus.val)

    def _open(self, span: Span) -> BinaryIO:
        """Held open, so that clearing the cache does not end a run."""
        return self.enter_context(Path(span.file).open("rb"))

    def training(self, step: int) -> list[Batch]:
        """This rank's micro-batches."""
        span, seed = self._job.corpus.train, self._job.config.seed
        each = math.ceil(self.sequences / len(self._islands))
        streams = (np.random.default_rng([seed, island, step]) for island in self._islands)
        starts = np.concatenate([s.integers(len(span) - self._job.context, size=each) for s in streams])
        mine = starts[self._world.rank * self._rows :][: self._rows]
        return [
            self._read(self._train, span, mine[first : first + self._micro])
            for first in range(0, self._rows, self._micro)
        ]

    def validation(self, batches: int | None = None) -> Iterator[Batch]:
        """This rank's part of every validation token, or of that many batches spread evenly over them."""
        span, world = self._job.corpus.val, self._world
        starts = np.arange(0, len(span) - 1, self._job.context)
        if batches and batches * self.sequences < len(starts):
            starts = starts[np.linspace(0, len(starts) - 1, batches * self.sequences, dtype=int)]
        # Under FSDP2 a forward pass is a collective, so all ranks make equally many, padded if need be.
        starts = np.pad(starts, (0, -len(starts) % (self._micro * world.size)), constant_values=len(span))
        for mine in starts.reshape(-1, world.size, self._micro)[:, world.rank]:
            yield self._read(self._val, span, mine)

    def _read(self, file: BinaryIO, span: Span, starts: Tokens) -> Batch:
        # Mapped anew each time: pages of a lasting map would count as this process's memory for ever.
        tokens = np.memmap(file, span.dtype, "r", shape=span.stop)[span.start :]
        places = starts[:, None] + np.arange(self._job.context + 1)
        rows = np.asarray(tokens).take(places, mode="clip").astype(np.int64)
        targets = np.where(places < len(span), rows, IGNORED)[:, 1:]
        return self._to_device(rows[:, :-1]), self._to_device(targets)

    def _to_device(self, array: Tokens) -> Tensor:
        tensor, device = torch.from_numpy(np.ascontiguousarray(array)), self._world.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        )
