"""What Skerry costs with a large model's tensors, on two hosts 3 Gbit/s apart. Needs root, and 20 GB.
The links alone, at 70B, need 20 GB of disk.

The pace is emulated: a step sleeps, and nudges the weights with noise. All from `DiLoCo.step()` on is real.
Figures are island 0's. Memory is the peak of what its processes hold beyond what they held before `DiLoCo`.
"""

import argparse
import contextlib
import itertools
import json
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.memory import private_bytes
from testbed import Network

CASES = {
    "20M": {"parameters": 20e6},
    "200M": {"parameters": 200e6},
    "200M, 4 ranks": {"parameters": 200e6, "ranks": 4},
    "LoRA on 200M": {"parameters": 200e6, "lora": True, "dtype": "bfloat16"},
    "LoRA on 2B": {"parameters": 2e9, "lora": True, "dtype": "bfloat16"},
}
DEFAULTS = {"ranks": 1, "lora": False, "dtype": "float32", "seed": 0, "folder": None, "rounds": 12}
DEFAULTS |= {"method": None}
PATIENCE = 1800


def variables(network):
    return {"GLOBAL_ADDR": network[0].address, "GLOBAL_PORT": 29300, "SKERRY_TOKEN": "a benchmark's secret"}


def start(network, index, size=2, first_host=0, **task):
    task = DEFAULTS | task | {"go": str(network.folder / "go")}
    env = variables(network) | ({"GLOBAL_WORLD_SIZE": size, "GLOBAL_RANK": index} if index < size else {})
    env |= {"WORLD_SIZE": task["ranks"], "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    command = (sys.executable, Path(__file__).with_name("island.py"), json.dumps(task))
    return [
        network[first_host + index].start(*command, env=env | {"RANK": rank}) for rank in range(task["ranks"])
    ]


def said(process, what):
    return json.loads(process.expect(rf"^{what} (.*)\n", PATIENCE)[1])


@contextlib.contextmanager
def peaks_of(ranks):
    """Bytes that are added to each rank, to the link, and to all at once."""
    processes, peaks, over = [psutil.Process(rank.pid) for rank in ranks], defaultdict(int), threading.Event()
    before = [private_bytes(process) for process in processes]

    def watch():
        while not over.wait(0.2):
            with contextlib.suppress(OSError, psutil.Error):  # A process has ended.
                now = {rank: private_bytes(one) - before[rank] for rank, one in enumerate(processes)}
                now["link"] = sum(map(private_bytes, processes[0].children()))
                for name, size in (*now.items(), ("all", sum(now.values()))):
                    peaks[name] = max(peaks[name], size)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        over.set()


def measure(task):
    with Network(2, mbit=3000) as network:
        ranks, [other] = start(network, 0, **task), start(network, 1, **task | {"ranks": 1})
        trained = max(said(process, "built")["trained"] for process in (*ranks, other))
        with peaks_of(ranks) as peaks:
            (network.folder / "go").touch()
            began = said(ranks[0], "began")["seconds"]
            times = [said(rank, "measured") for rank in ranks]
            for process in (*ranks, other):
                process.succeed(PATIENCE)
    each = [peaks[rank] / 1e6 for rank in range(len(ranks))]
    return (
        f"{trained / 1e6:.0f}M | {peaks['all'] / 1e6:,.0f} MB | {min(each):,.0f} to {max(each):,.0f} MB | "
        f"{peaks['link'] / 1e6:,.0f} MB | {times[0]['link'] / trained * 1e9:.1f} ns | "
        f"{max(one['rank'] for one in times) / trained * 1e9:.1f} ns | {began:.1f} s"
    )


def star(parameters, islands, method):
    """Only island 0 accepts connections, so it merges everything, and updates are not compressed."""
    with Network(islands, mbit=3000) as network:
        for host in network.hosts[1:]:
            host.close_ports()
        task = {
            "parameters": parameters,
            "method": method,
            "rounds": 3 if method == "classic" else 1,
            "size": islands,
        }
        processes = [start(network, index, **task)[0] for index in range(islands)]
        for process in processes:
            said(process, "built")
        with peaks_of(processes[:1]) as peaks:
            (network.folder / "go").touch()
            for process in processes:
                process.succeed(PATIENCE)
    print(
        f"A star's owner, {parameters / 1e6:.0f}M under Method.{method}(), with {islands} islands: "
        f"{peaks['all'] / 1e6:,.0f} MB, its rank {peaks[0] / 1e6:,.0f} MB "
        f"and its link {peaks['link'] / 1e6:,.0f} MB",
        flush=True,
    )


def link_alone(parameters, rounds=1):
    with Network(2) as network:
        command = (sys.executable, Path(__file__).with_name("link.py"), parameters, rounds)
        env = variables(network) | {"GLOBAL_WORLD_SIZE": 2}
        islands = [host.start(*command, env=env | {"GLOBAL_RANK": i}) for i, host in enumerate(network)]
        said(islands[0], "built")
        with peaks_of(islands[:1]) as peaks:
            seconds = max(said(island, "measured")["seconds"] for island in islands)
    print(f"The link alone, at {parameters / 1e9:g}B: {peaks['link'] / 1e6:,.0f} MB, {seconds:.0f} s a round")


def life(parameters):
    """Rounds, a joiner with other weights, a save at SIGTERM, a restore, and the end."""
    with Network(2, mbit=3000) as network, tempfile.TemporaryDirectory() as folder:
        (network.folder / "go").touch()
        task = {"parameters": parameters, "dtype": "bfloat16", "size": 1}
        [first] = start(network, 0, **task, folder=folder, rounds=10**6)
        said(first, "turned")
        [joiner] = start(network, 1, **task, seed=1, rounds=4)
        print(
            f"{parameters / 1e6:.0f}M parameters: joined in {said(joiner, 'began')['seconds']:.0f} s",
            flush=True,
        )
        said(joiner, "measured")
        first.signal(signal.SIGTERM)
        began = time.monotonic()
        assert first.wait(PATIENCE) == 143 and "Saved step" in first.output, first.output
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
        print(
            f"Saved {size / 1e9:.1f} GB and handed in its work in {time.monotonic() - began:.0f} s",
            flush=True,
        )
        joiner.succeed(PATIENCE)
        [first] = start(network, 0, **task, seed=2, folder=folder, rounds=4)
        restored = said(first, "began")
        assert restored["steps"], first.output
        print(f"Restored step {restored['steps']} in {restored['seconds']:.0f} s", flush=True)
        first.succeed(PATIENCE)


def relayed(parameters):
    """One island reads a tenth as fast as the other sends, and must first fetch all the weights."""
    with Network(3, mbit=3000) as network:
        network[2].shape(300)
        (network.folder / "go").touch()
        command = (sys.executable, "-m", "skerry", "coordinator", "--relay")
        relay, peak = network[0].start(*command, env=variables(network) | {"GLOBAL_WORLD_SIZE": 2}), 0
        task = {"parameters": parameters, "first_host": 1, "rounds": 8}
        islands = [start(network, index, seed=index, **task)[0] for index in range(2)]
        deadline = time.monotonic() + PATIENCE
        while all(one.status is None for one in (relay, *islands)) and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, psutil.Process(relay.pid).memory_info().rss)
            time.sleep(0.1)
        for process in (*islands, relay):
            process.succeed()
        passed = network[0].traffic()[0]
    print(f"A relay passed on {passed / 1e6:,.0f} MB for {parameters / 1e6:.0f}M, in {peak / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CASES, default=CASES)
    parser.add_argument(
        "--life", type=float, default=700e6, help="parameters to join, save and restore, or 0"
    )
    parser.add_argument("--relay", type=float, default=200e6, help="parameters to train through one, or 0")
    parser.add_argument("--star", type=float, default=17e6, help="parameters for a star's owner, or 0")
    parser.add_argument("--link", type=float, default=70e9, help="parameters for links alone, or 0")
    options = parser.parse_args()
    header = "Case|Trained|Island's peak|A rank's|The link's|Link's CPU|Busiest rank's CPU|Start"
    print(f"| {header.replace('|', ' | ')} |\n{'|---' * 8}|")
    for name in options.only:
        print(f"| {name} | {measure(CASES[name])} |", flush=True)
    print("\nProcessor time is for a trained parameter and turn.")
    for method, islands in itertools.product(("classic", "exact"), (2, 8) if options.star else ()):
        star(options.star, islands, method)
    if options.link:
        link_alone(options.link)
    if options.relay:
        relayed(options.relay)
    if options.life:
        life(options.life)


if __name__ == "__main__":
    main()
