"""A user's training loop, set up from one JSON argument. It prints its steps, and a result at the end."""

import hashlib
import json
import os
import signal
import sys
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import skerry
from skerry.island import connection

DEFAULTS = {
    "seed": 0,
    "width": 65,
    "depth": 1,
    "every": 10,
    "lr": None,
    "pace": 0.02,
    "total": 10**9,
    "stop_file": None,
    "wrap": None,
    "averages": False,
    "own_batches": True,
    "state": False,
    "method": {},
    "timeouts": {},
    "at": {},
    "log": {},
    "load": None,
    "save": None,
    "offload": None,
    "checkpoints": None,
    "workers": None,
    "frozen": False,
    "seed_by_rank": False,
    "frozen_seconds": connection.FROZEN_SECONDS,
}


def build(width, depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def wrap(model, how):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how in ("fsdp", "hsdp"):
        from torch.distributed.fsdp import fully_shard

        mesh, device = None, model[0].weight.device.type
        if how == "hsdp":
            mesh = dist.init_device_mesh(
                device, (2, dist.get_world_size() // 2), mesh_dim_names=("copy", "shard")
            )
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
    return model


def digest(model):
    found = hashlib.sha256()
    for tensor in getattr(model, "module", model).state_dict().values():
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        found.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes())
    return found.hexdigest()


def say(text):
    os.write(1, f"{text}\n".encode())


def misbehave(kind, model, optimizer, diloco):
    with torch.no_grad():
        if kind == "nan":
            for parameter in model.parameters():
                parameter.grad.fill_(float("nan"))
            optimizer.step()
        elif kind == "huge":
            model[2].weight.add_(1000)
        elif kind == "bit-rot":
            max(diloco._island.replica.shared.held.values(), key=lambda h: h.values.numel()).values[0] += 1e-3
        elif kind == "unfreeze":
            model.requires_grad_(True)
        elif kind == "raise":
            raise RuntimeError("a bug in the loop")
        elif kind == "kill rank 1" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def slowly(indices):
    time.sleep(0.3)
    return torch.tensor(indices)


def stop_asked(settings, device):
    asked = torch.tensor(int(bool(settings.stop_file) and Path(settings.stop_file).exists()), device=device)
    if dist.get_world_size() > 1:
        dist.all_reduce(asked)
    return bool(asked)


def main(settings):
    world = skerry.init()
    inputs = torch.randn(100_000, 16, generator=torch.Generator().manual_seed(1)).to(world.device)
    targets = (inputs[:, :4].sum(1, keepdim=True) / 2).sin()
    torch.manual_seed(settings.seed + world.rank * settings.seed_by_rank)
    connection.FROZEN_SECONDS = settings.frozen_seconds
    model = build(settings.width, settings.depth).to(world.device)
    model[2].requires_grad_(not settings.frozen)
    model = wrap(model, settings.wrap)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr or min(3e-3, 0.3 / settings.width))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 200))
    order = world.sampler(inputs) if settings.own_batches else range(len(inputs))
    batches = torch.utils.data.BatchSampler(order, 32, drop_last=True)
    if settings.workers:
        slow = settings.workers == "unlike" and world.rank == 1
        how = {"multiprocessing_context": "spawn" if slow else "fork", "collate_fn": slowly if slow else None}
        batches = torch.utils.data.DataLoader(range(len(inputs)), batch_sampler=batches, num_workers=1, **how)
    if settings.workers == "unshielded":  # As if they were older than skerry.init().
        BaseProcess.start = BaseProcess.start.__wrapped__
    stream = iter(batches if settings.workers else ())
    diloco = skerry.DiLoCo(
        model,
        every=settings.every,
        state={"optimizer": optimizer, "scheduler": scheduler} if settings.state else None,
        method=skerry.Method(**settings.method),
        timeouts=skerry.Timeouts(**settings.timeouts) if settings.timeouts else None,
        offload=settings.offload,
        checkpoints=skerry.Checkpoints(settings.checkpoints, 10**9) if settings.checkpoints else None,
    )
    if settings.load:
        diloco.load_state_dict(torch.load(settings.load))
    adam_steps = [int(moments["step"]) for moments in optimizer.state.values()]
    began = {
        "steps": diloco.steps,
        "hash": digest(model),
        "adam": adam_steps,
        "schedule": scheduler.last_epoch,
    }
    taken = 0
    say(f"began {json.dumps(began)}")
    while diloco.steps < settings.total and not stop_asked(settings, world.device):
        start = time.monotonic()
        if (batch := next(stream, None)) is None:
            batch = next(stream := iter(batches))
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs[batch]), targets[batch])
        loss.backward()
        diloco.log(loss=loss, **settings.log)
        if settings.at.get(str(taken + 1)) == "overflow":
            model[0].bias.grad[0] = float("inf")
        if settings.averages:
            diloco.average_gradients()
        if not settings.averages or model[0].bias.grad.isfinite().all():
            optimizer.step()
        else:
            say("skipped")
        scheduler.step()
        taken += 1
        if kind := settings.at.get(str(taken)):
            misbehave(kind, model, optimizer, diloco)
        time.sleep(max(0, start + settings.pace - time.monotonic()))
        diloco.step()
        if world.rank == 0:
            status = diloco.status()
            owners = sum(island.owner for island in status.islands)
            say(
                f"step {diloco.steps} round {status.round} islands {len(status.islands)} "
                f"owners {owners} clock {diloco._rounds.work.clock if diloco._rounds else 0} batch {batch[0]}"
                + (f" gradient {model[0].weight.grad.sum():.9g}" if settings.averages else "")
            )
        while kind == "pause" and not Path(f"{settings.stop_file}.go").exists():
            time.sleep(0.05)
    if settings.save:
        torch.save(diloco.state_dict(), settings.save)
    own = [] if settings.wrap else [weight.detach().clone() for weight in model.parameters()]
    diloco.finish()
    result = {"hash": digest(model), "steps": diloco.steps, "taken": taken, "began": began}
    with torch.no_grad():
        result["loss"] = nn.functional.mse_loss(model(inputs[:2000]), targets[:2000]).item()
        result["moved"] = [
            float((new - old).norm() / old.norm()) for new, old in zip(model.parameters(), own, strict=False)
        ]
    status = diloco.status()
    result |= {"busy": status.me.busy, "rounds": status.round, "schedule": scheduler.last_epoch}
    result["device"] = world.device.type
    result["events"] = [f"{event.island} {event.kind}: {event.reason}" for event in status.events]
    say(f"result {json.dumps(result)}")


if __name__ == "__main__":
    try:
        main(SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1])))
    except skerry.Error as error:
        say(f"{type(error).__name__}: {error}")
        sys.exit(2)
