"""A user's loop that saves in FOLDER/<island>, and stands still at step PAUSE to be killed or watched."""

import hashlib
import json
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import skerry

folder, pause, total = Path(sys.argv[1]), int(sys.argv[2]), 70
world = skerry.init()
torch.manual_seed(0)
inputs = torch.randn(2000, 8)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 100)
loader = DataLoader(range(2000), 8, sampler=world.sampler(inputs), generator=torch.Generator())
diloco = skerry.DiLoCo(
    model,
    every=5,
    state={"optimizer": optimizer, "scheduler": scheduler},
    checkpoints=skerry.Checkpoints(folder / str(world.island), every=20),
)
seen = {
    "resumed_from": diloco.resumed_from,
    "start": diloco.steps,
    "schedule": scheduler.last_epoch,
    "data": [],
}
for batch in loader:
    if diloco.steps >= total:
        break
    loss = (model(inputs[batch]) - inputs[batch]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    diloco.step()
    seen["data"].append(batch.tolist())
    seen.setdefault("first_loss", loss.item())
    if 0 < pause <= diloco.steps:
        print("paused", json.dumps(seen))
        signal.pause()
diloco.finish()
seen["weights"] = hashlib.sha256(
    b"".join(p.detach().numpy().tobytes() for p in model.parameters())
).hexdigest()
print("finished", json.dumps(seen))
