"""A follower's bytes and lag beside copying the weights, what it costs the run, and a pull's memory.

python -m benchmarks.follow        needs root
"""

import re
import resource
import signal
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import skerry
from testbed import Network, wait_until

MBIT, EVERY, PACE, TURNS = 20, 100, 0.1, 3
WIDTH, DEPTH = 512, 16
ME = (sys.executable, "-m", "benchmarks.follow")


def build(width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(DEPTH)))


def train():
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    diloco, round = skerry.DiLoCo(model, every=EVERY), 0
    while True:
        began, inputs = time.monotonic(), torch.randn(8, WIDTH)
        sum((layer(inputs) - inputs.roll(1, 1)).square().mean() for layer in model).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(max(0, began + PACE - time.monotonic()))
        diloco.step()
        if diloco._island.replica.round != round:
            round = diloco._island.replica.round
            print("round", diloco._rounds.work.clock, time.time(), diloco.steps, round)


def follow():
    follower = skerry.Follower(build().bfloat16())
    while True:
        if follower.update():
            print("round", follower.steps, time.time(), 0, follower._shown[1])
        time.sleep(0.01)


def copy(url, folder):
    """Only the bf16 weights, which is the least that a checkpoint could be. Saving them is not counted."""
    model, began = build().bfloat16(), time.monotonic()
    urllib.request.urlretrieve(url, f"{folder}/copy")
    model.load_state_dict(load_file(f"{folder}/copy"))
    print("seconds", time.monotonic() - began)


def idle(width):
    skerry.DiLoCo(build(int(width)))
    print("ready")
    signal.pause()


def pull(folder):
    from skerry.follow import pull  # noqa: F401 (so that torch's own memory is in the first figure)
    from skerry.tools.cli.pull import pull as command

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    command(Path(folder))
    print("grew", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)


def rounds(process):
    found = re.findall(r"^round (\d+) (\S+) (\d+) (\d+)\n", process.output, re.MULTILINE)
    return [(int(clock), float(at), int(steps), int(round)) for clock, at, steps, round in found]


def after(process, steps):
    """The first round from now on, and the first that many steps later."""
    seen = len(rounds(process))
    first = wait_until(lambda: rounds(process)[seen:], "a round", 300)[0]
    return first, wait_until(lambda: [r for r in rounds(process) if r[0] >= first[0] + steps], "more", 600)[0]


def pace(island):
    first, last = after(island, 2 * EVERY)
    return (last[1] - first[1]) / (last[2] - first[2])


def main(hosts, folder):
    near, _, far = hosts
    far.shape(MBIT)
    env = {"GLOBAL_ADDR": near.address, "GLOBAL_PORT": 29300, "GLOBAL_WORLD_SIZE": 2}
    env["SKERRY_TOKEN"] = "the-secret-of-this-benchmark"
    values = sum(p.numel() for p in build().parameters())
    print(f"{values / 1e6:.1f}M parameters, every={EVERY}, {PACE} s a step, {MBIT} Mbit/s to the follower")

    island, other = (hosts[rank].start(*ME, "train", env=env | {"GLOBAL_RANK": rank}) for rank in range(2))
    with island, other:
        paces = {"no follower": pace(island)}
        follower = far.start(*ME, "follow", env=env)
        after(follower, EVERY)
        start, before = after(follower, 0)[0], sum(far.traffic())
        paces["a follower"] = pace(island)
        wait_until(lambda: rounds(follower)[-1][0] >= start[0] + TURNS * EVERY, "more rounds")
        size, end = sum(far.traffic()) - before, rounds(follower)[-1]
        follower.signal(signal.SIGSTOP)
        paces["a stopped follower"] = pace(island)
    committed = {round: at for _, at, _, round in rounds(island)}
    lags = [at - committed[round] for clock, at, _, round in rounds(follower) if clock > start[0]]
    bits = 8 * size / values * EVERY / (end[0] - start[0])
    print(
        f"Follower: {bits:.1f} bits a parameter in {EVERY} steps, lag {statistics.median(lags):.2f} s ",
        end="",
    )
    print(f"(median of {len(lags)}, at most {max(lags):.2f} s)")
    print("A step with", ", ".join(f"{name}: {seconds * 1000:.0f} ms" for name, seconds in paces.items()))

    save_file(build().bfloat16().state_dict(), f"{folder}/weights")
    near.start(sys.executable, "-m", "http.server", 8000, "-b", near.address, cwd=folder).expect("Serving")
    before = sum(far.traffic())
    seconds = float(
        far.start(*ME, "copy", f"http://{near.address}:8000/weights", folder).expect(r"s (\S+)\n")[1]
    )
    print(f"Copy: {8 * (sum(far.traffic()) - before) / values:.1f} bits a parameter, lag {seconds:.2f} s")

    for width in (2048, 4096):
        with near.start(*ME, "idle", width, env=env | {"GLOBAL_RANK": 0, "GLOBAL_WORLD_SIZE": 1}) as island:
            island.expect("ready", 300)
            grew = int(re.search(r"grew (\d+)", near.start(*ME, "pull", folder, env=env).succeed(600))[1])
        size = Path(folder, "model.safetensors").stat().st_size
        print(f"A pull of {size / 1e6:.0f} MB raised the command's peak memory by {grew / 1e6:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        {role.__name__: role for role in (train, follow, copy, idle, pull)}[sys.argv[1]](*sys.argv[2:])
    else:
        with Network(3) as hosts, tempfile.TemporaryDirectory() as folder:
            main(hosts, folder)
