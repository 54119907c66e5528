"""The ranks' side of DiLoCo: what runs inside the training loop."""

from skerry.diloco.diloco import DiLoCo

__all__ = ["DiLoCo"]
