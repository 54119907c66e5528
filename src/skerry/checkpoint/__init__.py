"""Checkpoints that are written in the background, and load on any number of ranks."""

from skerry.checkpoint.keeper import Keeper
from skerry.checkpoint.settings import Checkpoints

__all__ = ["Checkpoints", "Keeper"]
