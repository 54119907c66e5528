"""A loop with all that real ones throw at DiLoCo. An island of several ranks shards the model."""

import json
import time

import torch
from island import digest, say
from torch import nn
from torch.distributed.fsdp import fully_shard

import skerry


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 24), nn.Linear(24, 11, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Linear(24, 24).requires_grad_(False)
        self.narrow = nn.Linear(24, 24, dtype=torch.bfloat16)
        self.norm = nn.BatchNorm1d(24)
        self.register_buffer("mask", torch.tensor([-torch.inf] + [0.0] * 10))

    def forward(self, tokens):
        hidden = self.narrow(self.frozen(self.embed(tokens)).bfloat16()).float()
        return self.head(self.norm(hidden)) + self.mask


def loss_on(tokens):
    tokens = tokens.to(world.device)
    return nn.functional.cross_entropy(model(tokens), tokens % 10 + 1)


def evaluate():
    model.eval()
    with torch.no_grad():
        loss = loss_on(torch.arange(11)).item()
    model.train()
    return loss


world = skerry.init()
torch.manual_seed(world.island)
model = Awkward().to(world.device)
frozen_at_first = digest(model.frozen)
if world.size > 1:
    for module in (model.narrow, model):
        fully_shard(module)
# GradScaler cannot unscale bf16 gradients, so that layer has an optimizer of its own.
wide = torch.optim.AdamW(
    [p for p in model.parameters() if p.requires_grad and p.dtype == torch.float32],
    0.03,
    fused=world.size == 1,
)
narrow = torch.optim.AdamW(model.narrow.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(wide, 120)
scaler = torch.amp.GradScaler(world.device.type)
diloco = skerry.DiLoCo(
    model, every=10, state={"wide": wide, "narrow": narrow, "scheduler": scheduler, "scaler": scaler}
)
narrow_at_first, first_loss, skipped, taken = digest(model.narrow), evaluate(), 0, 0
torch.manual_seed(100 * world.island + world.rank)
while diloco.steps < 120:
    model.zero_grad()
    taken += 1
    for _ in range(2):
        scaler.scale(loss_on(torch.randint(11, (32,))) / 2).backward()
    narrow.step()
    if taken == 3:
        model.embed.weight.grad.fill_(torch.inf)
    scale = scaler.get_scale()
    scaler.step(wide)
    scaler.update()
    skipped += scaler.get_scale() < scale
    scheduler.step()
    evaluate()  # It leaves FSDP2's root gathered when DiLoCo comes to write.
    time.sleep(0.01)
    diloco.step()
diloco.finish()
outcome = {"hash": digest(model), "frozen": digest(model.frozen), "frozen at first": frozen_at_first}
outcome |= {
    "tied": model.head.weight is model.embed.weight,
    "bf16 moved": digest(model.narrow) != narrow_at_first,
}
outcome |= {"statistics moved": bool(model.norm.running_mean.any() and model.norm.num_batches_tracked > 10)}
outcome |= {"skipped": skipped, "schedule": scheduler.last_epoch, "steps": diloco.steps}
say("result " + json.dumps(outcome | {"first loss": first_loss, "loss": evaluate()}))
