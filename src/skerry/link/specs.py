"""All that the islands of a run must agree on: the model's tensors, and the settings."""

import functools
import math
from typing import Annotated, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct
from msgspec.structs import replace

UNCOMPRESSED = 32
"""The number of bits that stands for no compression."""
MAX_TENSORS = 100_000

Size = Annotated[int, Meta(ge=0, le=2**48)]


class Spec(Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[Size, ...]
    kind: Literal["trainable", "frozen", "buffer"]
    dtype: str
    """As it is shared: float32 for all that is trained."""
    stacked: bool = False
    """Its last two dimensions are matrices of their own, as experts are."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def common(self) -> "Spec":
        """What islands must agree on. Frozen weights may be held in any precision."""
        return replace(self, dtype="float") if self.kind == "frozen" and "float" in self.dtype else self

    def matches(self, other: "Spec") -> bool:
        return self.common == other.common

    def __str__(self) -> str:
        detail = "" if self.kind == "trainable" else f", {self.kind}, {self.dtype}"
        return f"{self.name} (shape {list(self.shape)}{detail}{', stacked matrices' * self.stacked})"


class Pretrained(Struct, frozen=True):
    """What `from_pretrained` needs beside the weights. Islands may differ in it."""

    config: str = ""
    adapter: dict[str, str] = {}
    """For a PEFT model: the trained tensors, and their names in an adapter's file."""


class RunSpec(Struct, frozen=True, dict=True):
    tensors: Annotated[tuple[Spec, ...], Meta(max_length=MAX_TENSORS)]
    """By name, since pipeline stages know no common order."""
    every: Annotated[int, Meta(ge=1)]
    method: dict[str, bool | int | float | None]
    fragments: Annotated[int, Meta(ge=1, le=MAX_TENSORS)]
    signature: dict[str, str] = {}
    adapts: bool = False
    """`every` and `method` were left at their defaults, so `every` is only a yardstick here."""
    pretrained: Pretrained = Pretrained()
    quantised: Size = 0
    """How many frozen values are left out of `tensors`, since their bytes mean nothing alone."""

    @functools.cached_property
    def digest(self) -> str:
        """It stands for the spec in a greeting. Where two are equal, there is no `difference`."""
        common = (
            [spec.common for spec in self.tensors],
            self.every,
            self.method,
            self.signature,
            self.adapts,
        )
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(common, order="deterministic"))

    @functools.cached_property
    def numel(self) -> int:
        return sum(spec.numel for spec in self.tensors if spec.kind != "frozen")

    def mostly_frozen(self, unfrozen: int = 0) -> bool:
        """As under LoRA. What adapters learn is only a nudge, however far they move themselves."""
        sizes = {
            kind: sum(s.numel for s in self.tensors if s.kind == kind) for kind in ("frozen", "trainable")
        }
        return sizes["frozen"] + self.quantised - unfrozen > sizes["trainable"] + unfrozen

    def difference(self, run: "RunSpec") -> str | None:
        """The first way in which this island differs from the run."""
        for key in sorted({*self.signature, *run.signature}):
            if (mine := self.signature.get(key, "none")) != (theirs := run.signature.get(key, "none")):
                return f"This island has a different {key}: {mine} here, and {theirs} in the run."
        here, there = ({spec.name: spec for spec in one.tensors} for one in (self, run))
        # A weight says more than its bias does.
        for name in sorted(here | there, key=lambda name: (name.endswith("bias"), name)):
            own, other = here.get(name), there.get(name)
            if not (own and other and own.matches(other)):
                return (
                    f"This island has a different model. The first tensor that differs is {own or 'missing'} "
                    f"here, and {other or 'missing'} in the run. Build the same model on every island."
                )
        ours, others = ({"every": run_spec.every, **run_spec.method} for run_spec in (self, run))
        for key, value in ours.items():
            if value != others.get(key):
                mine, theirs = (
                    f"no {key}" if one is None else f"{key}={one}" for one in (value, others.get(key))
                )
                return (
                    f"This island has different settings: {mine} here, and {theirs} in the run. Give DiLoCo "
                    "the same `every` and `method` on every island."
                )
        if self.adapts != run.adapts:
            given, left = ("in the run", "here") if self.adapts else ("here", "in the run")
            return (
                f"This island has different settings: every={self.every} is given {given}, and left to "
                f"Skerry {left}. Give it on every island or on none."
            )
        return None
