"""Finds the master's address and port where the variables do not give them."""

import contextlib
import os
import socket
from dataclasses import replace

import psutil

from skerry.cluster.launchers import launcher_named
from skerry.cluster.placement import LOOPBACK, Placement, ports_for


def find_master(placement: Placement, timeout: float) -> Placement:
    """The same placement, with the master's address and port."""
    if placement.master_addr and placement.master_port:
        return placement
    if placement.world_size == 1:
        with socket.create_server((LOOPBACK, 0)) as spare:
            return replace(placement, master_port=spare.getsockname()[1])
    job = _launcher_process(placement)
    return replace(placement, job=job, master_port=ports_for(job)[0])


def _launcher_process(placement: Placement) -> str:
    """Names the nearest ancestor that is not a rank. All the ranks on this host descend from it."""
    variable = launcher_named(placement.launcher).rank.split()[0]
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if parent.environ().get(variable) == os.environ.get(variable):
                continue
        return f"process {parent.pid}"
    return placement.launcher
