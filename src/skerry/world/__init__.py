"""`skerry.init()`: from any launcher's variables to torch's default process group."""

from skerry.world.start import init
from skerry.world.world import World

__all__ = ["World", "init"]
