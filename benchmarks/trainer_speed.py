"""`skerry train` on one process, against a plain nanoGPT-style loop on the same model, data and batch.

python -m benchmarks.trainer_speed CORPUS.txt [--steps 150] [--repeats 3]

The plain loop has fused AdamW and memory-mapped data, and keeps no record. The trainer runs
with its defaults, metrics and display included. Both are timed from the end of step 10, with no evaluation.
Then one step of the trainer's Muon is timed against torch's, in CPU time on one thread.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

WARM_STEPS = 10


def plain_loop(corpus, steps, folder):
    import numpy as np
    import torch
    from torch import nn

    from skerry.trainer.model import Transformer
    from skerry.trainer.presets import SHAPES

    alphabet, tokens = np.unique(
        np.frombuffer(corpus.read_text().encode("utf-32-le"), "<u4"), return_inverse=True
    )
    tokens.astype(np.uint16).tofile(folder / "train.bin")
    model = Transformer(SHAPES["gpt-tiny"], len(alphabet))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(steps):
        if step == WARM_STEPS:
            started = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * min((step + 1) / 101, 1)
        data = np.memmap(folder / "train.bin", np.uint16, "r")
        rows = np.stack([data[at : at + 65] for at in np.random.randint(len(data) - 65, size=12)])
        rows = torch.from_numpy(rows.astype(np.int64))
        loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    return (time.perf_counter() - started) / (steps - WARM_STEPS)


def trainer(corpus, steps, folder):
    command = ["train", "--data", corpus, "--out", folder, "--steps", steps, "--optimizer", "adamw"]
    command += [
        "--set",
        "eval_every=0",
        "--set",
        "data.val_share=0.01",
        "--set",
        f"data.cache={folder}/cache",
    ]
    subprocess.run([sys.executable, "-m", "skerry", *map(str, command)], check=True, capture_output=True)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    seconds = {line["step"]: line["seconds"] for line in lines if line["kind"] == "train"}
    return (seconds[steps] - seconds[WARM_STEPS]) / (steps - WARM_STEPS)


def muon_steps(preset, repeats):
    import torch

    from skerry.trainer.model import Transformer
    from skerry.trainer.muon import Muon
    from skerry.trainer.presets import SHAPES

    torch.set_num_threads(1)
    weights = [weight for weight in Transformer(SHAPES[preset], 2).blocks.parameters() if weight.ndim == 2]
    optimizers = {torch.optim.Muon(weights, adjust_lr_fn="match_rms_adamw"): [], Muon(weights, 1e-3, 0.1): []}
    for _ in range(repeats):
        for optimizer, times in optimizers.items():
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            started = time.process_time()
            optimizer.step()
            times.append(1000 * (time.process_time() - started))
    return [statistics.median(times) for times in optimizers.values()]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    work = options.corpus, options.steps
    contenders = {
        "plain loop": lambda folder: in_new_process(plain_loop, *work, folder),
        "skerry train": lambda folder: trainer(*work, folder),
    }
    times = {name: [] for name in contenders}
    for _ in range(options.repeats):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                times[name].append(1000 * contender(Path(folder)))
    base = statistics.median(times["plain loop"])
    for name, found in times.items():
        middle = statistics.median(found)
        print(
            f"{name:<12} {middle:6.1f} ms a step ({min(found):.1f} to {max(found):.1f})  {base / middle:.2f}x"
        )
    torchs, ours = in_new_process(muon_steps, "gpt-tiny", 3 * options.repeats)
    print(f"Muon's step: torch's {torchs:.1f} ms, the trainer's {ours:.1f} ms  {torchs / ours:.1f}x")


if __name__ == "__main__":
    main()
