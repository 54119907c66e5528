"""One training twice: on whole batches in one process, and, as a script, by one island under Method.exact().

Five ranks each have a fifth of every batch. Island 0 shards, island 1 leaves its two ranks' gradients to
an optimizer that reduces them itself, and island 2 accumulates under a GradScaler.
"""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, RANKS = 40, 5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.wide, self.last = nn.Linear(6, 401), nn.Linear(401, 401), nn.Linear(401, 1)
        self.rare, self.never = nn.Embedding(9, 6, sparse=True), nn.Linear(6, 6)

    def forward(self, step, rank):
        inputs = torch.randn(8, 6, generator=torch.Generator().manual_seed(RANKS * step + rank))
        targets = inputs[:, :1].sin()
        if rank == 4 and step % 2:
            inputs = inputs + self.rare(torch.tensor([step % 9]))
        return (self.last(self.wide(self.first(inputs).tanh()).tanh()) - targets).square().mean()


def optimizer_for(model):
    """Its decay would shrink the unused layer, if that were given a gradient of zero."""
    dense = [p for name, p in model.named_parameters() if not name.startswith("rare")]
    groups = [{"params": dense, "weight_decay": 0.1, "momentum": 0.9}, {"params": model.rare.parameters()}]
    return torch.optim.SGD(groups, lr=0.01, foreach=False)


def in_one_process():
    optimizer = optimizer_for(model := Net())
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model(step, rank) for rank in range(RANKS)) / RANKS).backward()
        nn.utils.clip_grad_value_(model.wide.parameters(), 0.002)
        optimizer.step()
    return model.state_dict()


def as_an_island(folder):
    from torch.distributed.fsdp import fully_shard

    import skerry

    world, model = skerry.init(), Net()
    if world.island == 0:
        for module in (model.wide, model):
            fully_shard(module)
    optimizer, rank = optimizer_for(model), 2 * world.island + world.rank
    scaler, parts = torch.amp.GradScaler("cpu", enabled=world.island == 2), 1 + (world.island == 2)
    diloco = skerry.DiLoCo(model, every=20, method=skerry.Method.exact())
    while diloco.steps < STEPS:
        optimizer.zero_grad()
        for _ in range(parts):
            scaler.scale(model(diloco.steps, rank) / parts).backward()
        scaler.unscale_(optimizer)
        diloco.average_gradients()
        assert model.never.weight.grad is None
        nn.utils.clip_grad_value_(model.wide.parameters(), 0.002, foreach=False)
        for weight in model.wide.parameters() if world.island == 1 else ():
            dist.all_reduce(weight.grad.div_(2))
        scaler.step(optimizer)
        scaler.update()
        diloco.step()
    diloco.finish()
    weights = {n: w.full_tensor() if hasattr(w, "full_tensor") else w for n, w in model.state_dict().items()}
    torch.save(weights, f"{folder}/{rank}.pt")

    # More than an owner takes before it answers, in tiles too large to be summed from one message.
    large = nn.ParameterList(torch.zeros(2048, 2048) for _ in range(5))
    diloco = skerry.DiLoCo(large, method=skerry.Method.exact())
    for place, weight in enumerate(large):
        weight.grad = torch.full_like(weight, place + rank)
    diloco.average_gradients()
    for place, weight in enumerate(large):
        assert (weight.grad - place - 2).abs().max() < 1e-5
    diloco.finish()


if __name__ == "__main__":
    as_an_island(json.loads(sys.argv[1])["into"])
