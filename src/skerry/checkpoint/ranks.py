"""Agreement among an island's ranks, so that all load the same checkpoint or all raise the same error."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from skerry.diloco.crew import place
from skerry.errors import SetupError
from skerry.shutdown import settle_at_exit


def together(action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on every rank and returns each one's result. One rank's SetupError is raised by all."""
    try:
        outcome = {"result": action()}
    except SetupError as error:
        if place()[1] == 1:
            raise
        outcome = {"error": str(error)}
    outcomes = _gather(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise SetupError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def _gather(value: Any) -> list[Any]:
    """As all_gather_object, but in JSON: nothing from another host is unpickled."""
    if (size := place()[1]) == 1:
        return [value]
    settle_at_exit()
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    data = json.dumps(value).encode()
    length = torch.tensor([len(data)], device=device)
    dist.all_reduce(length, dist.ReduceOp.MAX)
    mine = torch.frombuffer(bytearray(data.ljust(int(length))), dtype=torch.uint8).to(device)
    theirs = [torch.empty_like(mine) for _ in range(size)]
    dist.all_gather(theirs, mine)
    return [json.loads(one.cpu().numpy().tobytes()) for one in theirs]
