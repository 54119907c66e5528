"""Ranks in host order on a Ray cluster. Needs the `ray` extra."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError('skerry.ray needs Ray. Install the extra: pip install ".[ray]"', name="ray")

from skerry.ray.bundles import ordered_bundles, place
from skerry.ray.workers import run

__all__ = ["ordered_bundles", "place", "run"]
