"""The model as islands see it: named whole tensors, divided into fragments and among owners."""

import math
from dataclasses import asdict
from itertools import zip_longest
from typing import Annotated, Literal

from msgspec import Meta, Struct

from skerry.compress.method import Method, defaults_for

MIN_STEPS_APART = 20
"""Short rounds use fewer fragments, so that one exchange can end before the next is due."""

Size = Annotated[int, Meta(ge=0, le=2**48)]


class Spec(Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[Size, ...]
    kind: Literal["trainable", "frozen", "buffer"]
    dtype: str
    """As it is shared: float32 for all that is trained."""
    edge: bool = False
    """An embedding table or output layer with few rows. It takes the plain mean under the flattened rule."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        detail = "" if self.kind == "trainable" else f", {self.kind}, {self.dtype}"
        detail += ", an embedding or output layer" * self.edge
        return f"{self.name} (shape {list(self.shape)}{detail})"


class Box(Struct, frozen=True, array_like=True):
    """A block of one tensor, by its position in the whole."""

    tensor: Size
    offset: tuple[Size, ...] = ()
    shape: tuple[Size, ...] = ()
    """Empty for the whole tensor."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))

    def numel(self, spec: Spec) -> int:
        return math.prod(self.shape) if self.shape else spec.numel

    def fits(self, spec: Spec) -> bool:
        if not self.shape:
            return not self.offset
        same_rank = len(self.offset) == len(self.shape) == len(spec.shape)
        return same_rank and all(cut.stop <= size for cut, size in zip(self.slices, spec.shape, strict=True))


Pieces = list[tuple[Box, bytes]]
"""An update or a step: encoded values for trainable tensors, and raw ones for buffers."""


class Recipe(Struct, frozen=True):
    """All that the islands of a run must agree on."""

    tensors: tuple[Spec, ...]
    every: Annotated[int, Meta(ge=1)]
    method: Method
    signature: dict[str, str] = {}
    adapts: bool = False
    """`every` and `method` were left at their defaults, so they follow the number of islands."""

    def among(self, islands: int) -> tuple[int, Method]:
        """`every` and the method while that many islands train. The fragments stay as they are."""
        return defaults_for(islands) if self.adapts else (self.every, self.method)

    @property
    def numel(self) -> int:
        return sum(spec.numel for spec in self.tensors if spec.kind != "frozen")

    def fragments(self) -> list[list[int]]:
        """Runs of neighbouring tensors, about equal in size."""
        count = max(1, min(self.method.fragments, self.every // MIN_STEPS_APART))
        groups: list[list[int]] = [[] for _ in range(count)]
        total, before = max(1, self.numel), 0
        for index, spec in enumerate(self.tensors):
            if spec.kind != "frozen":
                groups[min(count - 1, (before + spec.numel // 2) * count // total)].append(index)
                before += spec.numel
        return [group for group in groups if group] or [[]]

    def slots(self, owners: int) -> dict[int, int]:
        """Which owner merges each tensor: balanced over the whole model, and spread within each fragment.

        The first owner gets the least, since it is usually the coordinator, which has other things to send.
        """
        loads, slots = [0] * owners, {}
        for index in sorted(range(len(self.tensors)), key=lambda index: -self.tensors[index].numel):
            if self.tensors[index].kind != "frozen":
                slots[index] = loads.index(min(loads))
                loads[slots[index]] += self.tensors[index].numel
        lightest_first = sorted(range(owners), key=loads.__getitem__)
        places = {slot: place for place, slot in enumerate(lightest_first)}
        return {index: places[slot] for index, slot in slots.items()}

    def difference(self, run: "Recipe") -> str | None:
        """The first way in which this island differs from the run."""
        for key in sorted({*self.signature, *run.signature}):
            if (mine := self.signature.get(key, "none")) != (theirs := run.signature.get(key, "none")):
                return f"This island has a different {key}: {mine} here, and {theirs} in the run."
        for own, other in zip_longest(self.tensors, run.tensors):
            if own != other:
                return (
                    f"This island has a different model. The first tensor that differs is {own or 'missing'} "
                    f"here, and {other or 'missing'} in the run. Build the same model on every island."
                )
        ours, others = ({"every": recipe.every, **asdict(recipe.method)} for recipe in (self, run))
        for key, value in ours.items():
            if value != others[key]:
                return (
                    f"This island has different settings: {key}={value} here, and {key}={others[key]} in the "
                    "run. Give DiLoCo the same `every` and `method` on every island."
                )
        if self.adapts != run.adapts:
            given, left = ("in the run", "here") if self.adapts else ("here", "in the run")
            return (
                f"This island has different settings: every={self.every} is given {given}, and left to "
                f"Skerry {left}. Give it on every island or on none."
            )
        return None
