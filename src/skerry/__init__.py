"""Train one PyTorch model on the machines you have, wherever they are."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from skerry.errors import Error, LinkError, SetupError

if sys.platform == "win32":
    raise SetupError(
        "Skerry does not run on Windows itself. Use WSL: run `wsl --install`, and install Skerry inside it."
    )

if TYPE_CHECKING:
    from skerry.checkpoint import Checkpoints
    from skerry.diloco import DiLoCo
    from skerry.follower import Follower
    from skerry.outer.method import Method
    from skerry.protocol.rules import Timeouts
    from skerry.world import World, init

__all__ = [
    "Checkpoints",
    "DiLoCo",
    "Error",
    "Follower",
    "LinkError",
    "Method",
    "SetupError",
    "Timeouts",
    "World",
    "init",
]

# Loaded on first use, so that commands such as `skerry env` never import torch.
_HOMES = {
    "Checkpoints": "skerry.checkpoint",
    "DiLoCo": "skerry.diloco",
    "Follower": "skerry.follower",
    "Method": "skerry.outer.method",
    "Timeouts": "skerry.protocol.rules",
    "World": "skerry.world",
    "init": "skerry.world",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'skerry' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
