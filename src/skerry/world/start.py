"""init(), from top to bottom."""

import os
import secrets
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from skerry.cluster import cores
from skerry.cluster.inheritance import before_init, export, locate
from skerry.cluster.interfaces import is_own
from skerry.cluster.islands import Run, is_loopback, read_run
from skerry.cluster.placement import Placement, start_timeout, text
from skerry.cluster.roll import Seat
from skerry.log import configure, log
from skerry.shutdown import settle_at_exit
from skerry.world.adoption import adopt
from skerry.world.assembly import Assembly, assemble
from skerry.world.devices import choose_backend, parse_device
from skerry.world.group import create_group, create_mpi_group
from skerry.world.slow_link import watch_links
from skerry.world.store import Meeting
from skerry.world.world import World


@dataclass
class _Started:
    """What the last init() left. Like torch's default group, there is one for the whole process."""

    world: World | None = None
    group: int = 0
    """The group's id. A reference would keep its threads alive after destroy_process_group()."""
    placement: Placement | None = None
    meeting: Meeting | None = None


_last = _Started()


def init(
    backend: str | None = None,
    *,
    device: str | torch.device | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    timeout: float | timedelta | None = None,
) -> World:
    """Makes this island torch's default process group, under any launcher or none.

    Arguments beat variables, and variables beat detection. A second call returns the same World, and a
    process group that already exists is kept.

    Args:
        backend: NCCL on GPUs and Gloo on CPUs, unless this or SKERRY_BACKEND names another.
        device: This rank's own GPU if there are any, else the CPU.
        rank: Like RANK. The roll call may renumber it, to keep a host's ranks together.
        world_size: Like WORLD_SIZE.
        master_addr: Like MASTER_ADDR.
        master_port: Like MASTER_PORT.
        timeout: Seconds to wait for the island's other ranks. Like SKERRY_INIT_TIMEOUT; 300 by default.
    """
    configure()
    settle_at_exit()
    run = read_run(os.environ)
    if _last.world and dist.is_initialized() and _last.group == id(dist.group.WORLD):
        return _last.world
    seconds = start_timeout(
        os.environ, timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    )
    backend = (backend or text(os.environ, "SKERRY_BACKEND")).lower().replace("oneccl", "ccl") or None
    if backend == "mpi" and not dist.is_initialized():
        choose_backend(backend, parse_device(device, backend))
        create_mpi_group()
    if dist.is_initialized():
        seat, chosen, number = adopt(parse_device(device, str(dist.get_backend())), _joiner_number())
        os.environ.update(_rank_variables(seat))
    else:
        given = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "MASTER_ADDR": master_addr,
            "MASTER_PORT": master_port,
        }
        placement = _place({name: str(value) for name, value in given.items() if value is not None})
        seat, chosen, number = _start(placement, parse_device(device, backend), backend, seconds)
    island, islands = _island(run, number)
    place = (seat.rank, seat.size, seat.local_rank, seat.local_size, seat.node_rank)
    _last.world, _last.group = World(chosen, *place, island, islands), id(dist.group.WORLD)
    return _last.world


def _place(arguments: dict[str, str]) -> Placement:
    placement = locate(os.environ, arguments)
    for warning in placement.warnings:
        log.warning(warning)
    return placement


def _start(
    placement: Placement, device: torch.device, backend: str | None, timeout: float
) -> tuple[Seat, torch.device, int]:
    earlier = _last.meeting if placement == _last.placement else None
    assembly = assemble(placement, timeout, device=device, backend=backend, meeting=earlier)
    _last.placement, _last.meeting = placement, assembly.meeting
    seat = assembly.seat
    number = int(assembly.store.compare_set("island", "", str(_joiner_number())))
    if seat.gpu is not None:
        device = torch.device("cuda", seat.gpu)
    export(_variables(assembly, placement))
    if "nccl" in assembly.caller.backend:
        from skerry.world.nccl_trial import settle_nccl  # Jobs on CPUs need not load it.

        master = assembly.meeting.host
        settle_nccl(
            assembly.store,
            rank=seat.rank,
            size=seat.size,
            hosts=seat.nodes,
            device=device,
            master_addr=master,
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _share_cores(seat, placement)
    log.debug(f"{placement.launcher}'s rank {placement.rank} is {seat}, on {device} and {assembly.route}.")
    create_group(assembly, device, timeout)
    if seat.nodes > 1:
        watch_links(assembly.store, seat.local_rank)
    return seat, device, number


def _rank_variables(seat: Seat) -> dict[str, str]:
    values = {"RANK": seat.rank, "WORLD_SIZE": seat.size, "GROUP_RANK": seat.node_rank}
    values |= {"LOCAL_RANK": seat.local_rank, "LOCAL_WORLD_SIZE": seat.local_size}
    return {name: str(value) for name, value in values.items()}


def _variables(assembly: Assembly, placement: Placement) -> dict[str, str]:
    seat, meeting, before = assembly.seat, assembly.meeting, before_init(os.environ)
    master = placement.master_addr or meeting.host
    if placement.sources.get("master_addr", "").startswith("SLURM_") and not is_loopback(seat.first):
        # The first listed host holds the store, but other libraries take MASTER_ADDR for rank 0's host.
        master = seat.first
    elif not placement.master_addr and is_own(master) and seat.nodes > 1:
        master = assembly.route.address
    values = _rank_variables(seat) | {"MASTER_ADDR": master, "MASTER_PORT": str(meeting.port)}
    # Gloo's interface matters under NCCL too: DiLoCo makes a Gloo group of its own.
    values["GLOO_SOCKET_IFNAME"] = text(before, "GLOO_SOCKET_IFNAME") or assembly.route.interface
    if "nccl" in assembly.caller.backend:
        values["NCCL_SOCKET_IFNAME"] = text(before, "NCCL_SOCKET_IFNAME") or f"={assembly.route.interface}"
    return values


def _share_cores(seat: Seat, placement: Placement) -> None:
    if placement.launcher == "none":
        return
    usable = cores.usable_cores()
    defaults = {usable, len(cores.allowed_cpus()), psutil.cpu_count(logical=False)}
    if cores.threads_were_chosen(os.environ):
        if placement.launcher != "torchrun" or not cores.one_thread_is_torchruns_choice():
            return
        defaults = {1}
    elif any(name.startswith(("OMPI_", "PMI_", "I_MPI_", "MV2_")) for name in os.environ):
        defaults.add(1)  # MKL, which torch asks for its default, takes fewer threads under MPI.
    # Any other count came from torch.set_num_threads().
    if torch.get_num_threads() in defaults:
        torch.set_num_threads(max(1, usable // seat.sharers))


def _joiner_number() -> int:
    return 1000 + secrets.randbelow(2**20 - 1000)


def _island(run: Run | None, joiner_number: int) -> tuple[int, int | None]:
    if run is None:
        return 0, 1
    return (joiner_number if run.index is None else run.index), run.size
