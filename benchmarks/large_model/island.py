"""A rank with a large model's tensors and an emulated pace."""

import ctypes
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import skerry

WIDTH, LORA_RANK, STEP_SECONDS, EVERY = 2048, 16, 0.1, 80


def build(world, task):
    """Square matrices, sharded by rows as FSDP2 does it."""
    mesh = dist.init_device_mesh("cpu", (world.size,)) if world.size > 1 else None
    torch.manual_seed(task.seed)
    rows, model = (0.02 * torch.randn(WIDTH, WIDTH)).chunk(world.size)[world.rank], nn.ParameterList()
    for layer in range(round(task.parameters / WIDTH**2)):
        values = rows.roll(layer, 1).to(getattr(torch, task.dtype))
        values = DTensor.from_local(values, mesh, [Shard(0)]) if mesh else values
        model.append(nn.Parameter(values, requires_grad=not task.lora))
        if task.lora:
            model.extend([0.02 * torch.randn(LORA_RANK, WIDTH), torch.zeros(WIDTH, LORA_RANK)])
    return model


def say(what, **facts):
    print(what, json.dumps(facts), flush=True)


def main(task):
    world = skerry.init()
    model = build(world, task)
    trained = [p.detach() for p in model.parameters() if p.requires_grad]
    local = [(p.to_local() if isinstance(p, DTensor) else p).view(-1) for p in trained]
    noise, training = (
        4e-3 * torch.randn(WIDTH**2 + 9973, generator=torch.Generator().manual_seed(world.island)),
        0,
    )

    def train():
        """Every value moves once in 20 steps, so that none is cheap to send."""
        nonlocal training
        end, began = time.monotonic() + STEP_SECONDS, time.thread_time()
        for values in local[diloco.steps % 20 :: 20]:
            values.add_(noise[diloco.steps * 97 % 9973 :][: len(values)])
        if task.method == "exact":
            for weight in model.parameters():
                weight.grad = noise[: weight.numel()].view(weight.shape).clone()
            diloco.average_gradients()
        training += time.thread_time() - began
        time.sleep(max(0, end - time.monotonic()))

    def reach(condition):
        """Returns the round, and the processor time so far of this rank and of its link."""
        while True:
            status = diloco.status()
            dist.broadcast(facts := torch.tensor([status.round, condition(status)]), 0)
            if facts[1]:
                link = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
                return int(facts[0]), time.process_time() - training - agreeing * diloco.steps, link
            train()
            diloco.step()

    dist.barrier()
    began = time.process_time()
    for _ in range(20):
        time.sleep(STEP_SECONDS)
        dist.broadcast(torch.tensor([0, 0]), 0)
    agreeing = (time.process_time() - began) / 20  # This loop's own cost a step, which is not Skerry's.
    ctypes.CDLL(None).malloc_trim(0)  # Memory that building has freed would hide some of Skerry's.
    say("built", trained=sum(p.numel() for p in trained))
    while not Path(task.go).exists():
        time.sleep(0.05)
    began = time.monotonic()
    checkpoints = task.folder and skerry.Checkpoints(task.folder, every=10**9, keep=1)
    settings = (
        {"every": 20, "method": getattr(skerry.Method, task.method)()} if task.method else {"every": EVERY}
    )
    diloco = skerry.DiLoCo(model, checkpoints=checkpoints, **settings)
    say("began", seconds=time.monotonic() - began, steps=diloco.steps)
    first = diloco.status().round
    start = reach(lambda status: status.round >= first + min(4, task.rounds - 1))
    say("turned")
    end = reach(lambda status: status.round >= first + task.rounds)
    turns = max(1, end[0] - start[0]) / 4
    say("measured", rank=(end[1] - start[1]) / turns, link=(end[2] - start[2]) / turns)
    diloco.finish()


main(SimpleNamespace(**json.loads(sys.argv[1])))
