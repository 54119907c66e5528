"""The model as islands see it, in tiles and fragments, and which of an island's ranks does what with each."""

from collections import defaultdict
from dataclasses import dataclass, field

from skerry.errors import SetupError
from skerry.link.specs import MAX_TENSORS, Spec
from skerry.tensors.boxes import BAND, Box, Grid
from skerry.tensors.ranks import Claims, Loads


def unite(by_rank: list[list[Spec]]) -> tuple[Spec, ...]:
    """The whole model, from what each rank has of it."""
    specs: dict[str, Spec] = {}
    for rank, own in enumerate(by_rank):
        for spec in own:
            if (first := specs.setdefault(spec.name, spec)) != spec:
                raise SetupError(
                    f"Rank {rank} has {spec}, and an earlier rank has {first}. Ranks must hold the same "
                    "tensor under one name: keep the whole model's names, and shard with DTensors."
                )
    if not any(spec.kind == "trainable" and spec.numel for spec in specs.values()):
        raise SetupError("The model has no parameter that requires a gradient, so there is nothing to merge.")
    if len(specs) > MAX_TENSORS:
        raise SetupError(
            f"The model has {len(specs)} tensors, and the limit is {MAX_TENSORS}. Stack its experts."
        )
    return tuple(spec for _, spec in sorted(specs.items()))


@dataclass(frozen=True, slots=True)
class Piece:
    """What a shard has of a tile."""

    tile: int
    box: Box
    shard: Box
    ranks: tuple[int, ...]
    """All that have the shard."""
    holder: int
    """The one of them that keeps the piece's shared weights."""


@dataclass(slots=True)
class Tile:
    spec: Spec
    box: Box
    fragment: int | None
    """None if it is frozen."""
    pieces: list[Piece] = field(default_factory=list)
    merger: int = 0
    """The rank that keeps its momentum, and merges it when the island owns it."""


def stripe(specs: tuple[Spec, ...], count: int, frozen: bool = False) -> dict[str, int]:
    """Deals tensors to fragments, largest first, so that each has a like share of every stage and rank."""
    loads = Loads(count)
    merged = sorted(
        (spec for spec in specs if (spec.kind == "frozen") == frozen), key=lambda spec: -spec.numel
    )
    return {spec.name: loads.give(spec.numel, range(count)) for spec in merged}


def lay_out(specs: tuple[Spec, ...], fragments: int, claims: Claims, ranks: int) -> list[Tile]:
    """The tiles and their order follow from the specs alone. Only pieces and mergers are this island's."""
    fragment_of, shards = stripe(specs, fragments), defaultdict(list)
    for (name, shard), holders in claims.items():
        shards[name].append((shard, holders))
    # Ranks are balanced within each fragment, since a round takes as long as its busiest rank.
    holding: dict[int | None, Loads] = defaultdict(lambda: Loads(ranks))
    merging: dict[int | None, Loads] = defaultdict(lambda: Loads(ranks))
    tiles: list[Tile] = []
    for spec in specs:
        if (held := sum(shard.numel for shard, _ in shards[spec.name])) != spec.numel:
            raise SetupError(
                f"The ranks' shards of {spec} hold {held} values in all. Shard it alike on all that have it."
            )
        grid, first = Grid(Box.whole(spec.shape), rows=BAND, stacked=spec.stacked), len(tiles)
        fragment = fragment_of.get(spec.name)
        tiles += [Tile(spec, box, fragment) for box in grid]
        for shard, sharers in shards[spec.name]:
            for index in (first + place for place in grid.overlapping(shard)):
                box = tiles[index].box.overlap(shard)
                assert box is not None
                # Statistics differ between ranks, and the first one's count.
                holder = sharers[0] if spec.kind == "buffer" else holding[fragment].give(box.numel, sharers)
                tiles[index].pieces.append(Piece(index, box, shard, sharers, holder))
        for tile in tiles[first:]:
            candidates = [*(piece.holder for piece in tile.pieces), *range(ranks)]
            tile.merger = merging[fragment].give(tile.box.numel, candidates)
    return tiles
