"""Every run that the benchmark makes."""

from dataclasses import dataclass

from benchmarks.training import Case


@dataclass(frozen=True)
class Link:
    mbit: int | None = None
    round_trip_ms: int = 0
    loss_percent: float = 0


LINKS = {"fast": Link(), "slow": Link(10), "far": Link(10, round_trip_ms=100, loss_percent=1)}
HEADLINE = Case("code", "ddp", lr=0.004, steps=2000, batch=8, optimizer="muon")
GROUPS = {}
