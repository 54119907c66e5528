"""Placement groups: getting one by a deadline, and putting its bundles in order."""

import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from skerry.errors import SetupError
from skerry.log import configure, log

_SLIVER = 0.001
"""The share of a GPU that a probe takes, so that it fits beside actors that share the bundle."""


def natural(text: object) -> list[tuple[int, str]]:
    """A sort key under which GPU 10 follows GPU 9, and 10.0.0.10 follows 10.0.0.9."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d+|\D+", str(text))]


def host_order() -> dict[str, int]:
    """Each node's place, by address. Every group on the cluster sees the same order."""
    nodes = sorted(ray.nodes(), key=lambda node: (natural(node["NodeManagerAddress"]), node["NodeID"]))
    return {node["NodeID"]: place for place, node in enumerate(nodes)}


def inside(group: PlacementGroup, bundle: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, bundle, placement_group_capture_child_tasks=False)


def _amounts(resources: Mapping[str, float], names: Iterable[str]) -> str:
    return " + ".join(f"{resources.get(name, 0):g} {name}" for name in sorted(names))


def _shortfall(bundles: Sequence[Mapping[str, float]]) -> str:
    names = {name for bundle in bundles for name in bundle}
    asked = Counter(_amounts(bundle, bundle) for bundle in bundles)
    hosts = Counter(_amounts(node["Resources"], names) for node in ray.nodes() if node["Alive"])
    return (
        f"Asked for: {', '.join(f'{count} x ({kind})' for kind, count in asked.items())}. "
        f"Hosts: {', '.join(f'{count} x ({kind})' for kind, count in hosts.items())}. "
        f"Free in all: {_amounts(ray.available_resources(), names)}."
    )


def _await_placement(group: PlacementGroup, timeout: float) -> None:
    configure()
    deadline = time.monotonic() + timeout
    while (table := ray.util.placement_group_table(group))["state"] != "CREATED":
        if table["state"] == "REMOVED":
            raise SetupError("The placement group has been removed. Make a new one.")
        if group.wait(max(1, min(10, round(deadline - time.monotonic())))):
            return
        if time.monotonic() >= deadline:
            raise SetupError(
                f"Ray could not place the {table['strategy']} group in {timeout:g} s. "
                f"{_shortfall(group.bundle_specs)}\nEach bundle must fit on one host. Ask for less, "
                "free what other groups hold, or raise the timeout if the cluster is still growing."
            )
        log.info(f"Waiting for Ray to place the group. {_shortfall(group.bundle_specs)}")


def place(
    bundles: Sequence[Mapping[str, float]], *, strategy: str = "PACK", timeout: float = 120
) -> PlacementGroup:
    """A placement group that is ready. If that takes over `timeout` seconds, the request is withdrawn."""
    group: PlacementGroup = ray.util.placement_group([dict(bundle) for bundle in bundles], strategy=strategy)
    try:
        _await_placement(group, timeout)
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return group


def ordered_bundles(group: PlacementGroup, *, timeout: float = 120) -> list[int]:
    """The group's bundle indices, by host and then by GPU id. Rank r belongs in bundle `result[r]`."""
    _await_placement(group, timeout)
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    hosts, gpus = host_order(), _probe_gpus(group, nodes, timeout)
    return sorted(nodes, key=lambda bundle: (hosts[nodes[bundle]], natural(gpus.get(bundle, "")), bundle))


def _probe_gpus(group: PlacementGroup, nodes: Mapping[int, str], timeout: float) -> dict[int, str]:
    """Only code inside a bundle learns its GPU. Tasks, one a host at a time, reuse one worker process."""
    probe: Any = ray.remote(num_cpus=0, num_gpus=_SLIVER, max_calls=0)(lambda: ray.get_gpu_ids()[0])
    by_host = defaultdict(list)
    for bundle, resources in enumerate(group.bundle_specs):
        if resources.get("GPU"):
            by_host[nodes[bundle]].append(bundle)
    gpus: dict[int, str] = {}
    for wave in itertools.zip_longest(*by_host.values()):
        asked = {
            probe.options(scheduling_strategy=inside(group, bundle)).remote(): bundle
            for bundle in wave
            if bundle is not None
        }
        try:
            _, late = ray.wait(list(asked), num_returns=len(asked), timeout=timeout)
            if late:
                raise SetupError(
                    f"Bundles {sorted(asked[ref] for ref in late)} named no GPU in {timeout:g} s.\n"
                    "Actors may hold the whole of each GPU. Order the bundles before you start them."
                )
            gpus |= zip(asked.values(), map(str, ray.get(list(asked))), strict=True)
        except BaseException:
            for ref in asked:
                ray.cancel(ref, force=True)
            raise
    return gpus
