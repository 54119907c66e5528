"""Ports, GPUs and cores for the processes that start on this host."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping

from skerry.cluster import cores


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the kernel gives to nobody else meanwhile, but that a server may still bind."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()  # Only Linux lets a second socket bind beside one that does not listen.
        yield port


def gpu_names(environ: Mapping[str, str]) -> list[str]:
    """This host's GPUs, as CUDA_VISIBLE_DEVICES would name them. Asking torch would take seconds."""
    if "CUDA_VISIBLE_DEVICES" in environ:
        names = [name.strip() for name in environ["CUDA_VISIBLE_DEVICES"].split(",")]
        return [name for name in names if name not in ("", "-1", "NoDevFiles")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def share_of_host(
    environ: Mapping[str, str], gpus: list[str], *, first: int, ranks: int, total: int
) -> dict[str, str]:
    """Variables for `ranks` of this host's `total` processes, counting from the `first`."""
    share = {"PYTHONUNBUFFERED": "1"}
    if not cores.threads_were_chosen(environ):
        share["OMP_NUM_THREADS"] = str(max(1, cores.usable_cores() // total))
    if gpus and ranks < total:
        # With too few GPUs, islands share them.
        mine = dict.fromkeys(gpus[(first + rank) % len(gpus)] for rank in range(ranks))
        share["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
    return share
