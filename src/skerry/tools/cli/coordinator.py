import asyncio
import os
from typing import NoReturn

from skerry.errors import Error, SetupError
from skerry.link import local
from skerry.link.client import prepare_grpc
from skerry.link.run import read_run
from skerry.log import log
from skerry.protocol.rules import Timeouts
from skerry.tools.cli.options import Switch


def coordinator(*, relay: Switch = False, timeout: float = 86400.0) -> None:
    """Coordinate a run from a machine that does not train, for islands that are all behind NAT.

    It listens at GLOBAL_ADDR and GLOBAL_PORT, waits for GLOBAL_WORLD_SIZE islands, and ends with the run.
    It needs no GPU and no model code, but without --relay it needs torch, and 8 bytes of memory a parameter.

    Args:
        relay: Hold no model, and only pass on what the islands send each other. They do the merging.
        timeout: Seconds to wait for the islands to arrive, or to return after all have left.
    """
    # The islands' own names may be in a shared script.
    run = read_run({k: v for k, v in os.environ.items() if k not in ("GLOBAL_RANK", "GLOBAL_UNIQUE_ID")})
    if run is None or run.size is None:
        raise SetupError(
            "Set GLOBAL_ADDR and GLOBAL_PORT to where the islands will find this machine, and "
            "GLOBAL_WORLD_SIZE to the number of islands that the run starts with."
        )
    log.info("Coordinating at %s.", run.address)
    start = local.Start(run, Timeouts(start=timeout), relays=relay)
    if relay:
        prepare_grpc()
        asyncio.run(_relay(start))
    from skerry.island.coordinator import coordinate  # A relay's machine may have no torch.

    coordinate(start)
    log.info("The run is over.")


async def _relay(start: local.Start) -> NoReturn:
    from skerry.link.driver import Relay

    status = 0
    try:
        await Relay(start).run()
        log.info("The run is over.")
    except Error as error:
        status = 2
        log.error("%s", error)
    except asyncio.CancelledError:  # Ctrl-C.
        status = 130
    os._exit(status)  # gRPC's orderly shutdown can wait for ever on a silent peer.
