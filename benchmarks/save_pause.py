"""How long a save pauses training at GPT-2's 124M parameters with AdamW, against torch's own ways to save.

python -m benchmarks.save_pause [--folder DIR]
"""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from skerry.checkpoint import Checkpoints, Keeper


def build(layers):
    """GPT-2's tensors. Only their sizes matter to a save."""
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(layers)]
    return nn.ModuleList([nn.Embedding(50257, 768), nn.Embedding(1024, 768), *blocks, nn.LayerNorm(768)])


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def longest_stall(busy):
    """Runs Python while `busy()`, and returns the longest time that the writer kept it from running."""
    longest, last = 0.0, time.perf_counter()
    while busy():
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return max(longest, time.perf_counter() - last)


def show(name, pauses, note=""):
    print(f"{name:<16} first {pauses[0]:6.3f} s   later {statistics.median(pauses[1:]):6.3f} s   {note}")


def measure(folder, layers, saves):
    model = build(layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    keeper = Keeper(Checkpoints(folder / "skerry", keep=1), model, {"optimizer": optimizer}, None)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    # Saves are minutes apart in a run, so each here starts with the writer at rest.
    keeper._thread.join()
    pauses, stalls, totals = [], [], []
    for step in range(saves):
        start = time.perf_counter()
        pauses.append(seconds(keeper.save, step, {}))
        stalls.append(longest_stall(keeper._thread.is_alive))
        totals.append(time.perf_counter() - start)
    keeper.close()
    size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    shutil.rmtree(folder / "skerry")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters / 1e6:.0f}M parameters, {size / 1e9:.2f} GB a checkpoint. Training pauses for:")
    note = f"(on disk after {statistics.median(totals):.1f} s; longest stall meanwhile {max(stalls):.3f} s)"
    show("Skerry", pauses, note)

    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    # Its option to reuse buffers pins them, which needs a GPU.
    writer = dcp.FileSystemWriter(folder / "dcp")
    pauses = []
    for _ in range(saves):
        start = time.perf_counter()
        written = dcp.async_save(state, storage_writer=writer, no_dist=True)
        pauses.append(time.perf_counter() - start)
        written.result()
    show("dcp.async_save", pauses)
    show("torch.save", [seconds(torch.save, state, folder / "state.pt") for _ in range(saves)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write, with room for 3 GB (default: the temporary folder)")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--saves", type=int, default=3, choices=range(2, 21), metavar="2..20")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        measure(Path(folder), options.layers, options.saves)


if __name__ == "__main__":
    main()
