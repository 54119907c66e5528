"""Skerry beside DDP, PowerSGD and torchft on shaped links. See docs/performance.md."""
