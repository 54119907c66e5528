"""A long run with a random fault at a fixed interval, beside a calm run of the same number of tokens."""

import contextlib
import random
import signal
import statistics
import time

import psutil

from benchmarks.faults.trio import Trio, steps

INTERVAL = 30
OUTAGE = 12
"""Seconds for which a partition or a freeze lasts: long enough for the island to be dropped."""
FAULTS = ("kill -9", "SIGTERM", "partition", "freeze", "NaN", "reset connections")


def _strike(trio, kind, index):
    island, host = trio.islands[index], trio.hosts[index]
    if kind in ("kill -9", "SIGTERM"):
        island.signal(signal.SIGKILL if kind == "kill -9" else signal.SIGTERM)
        island.wait()
        trio.islands[index] = trio.start(index)
    elif kind == "partition":
        host.unplug()
        time.sleep(OUTAGE)
        host.plug()
    elif kind == "freeze":
        processes = [psutil.Process(pid) for pid in host.pids()]
        for process in processes:
            process.suspend()
        time.sleep(OUTAGE)
        for process in processes:
            process.resume()
    elif kind == "NaN":
        (trio.hosts.folder / f"poison-{index}").touch()
    else:
        host.run("ss", "--kill", "--tcp")


def _megabytes(host):
    total = 0
    for pid in host.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += psutil.Process(pid).memory_info().rss
    return total / 1e6


def _final_loss(trio, timeout):
    losses = {float(island.expect(r"^loss (\S+) end", timeout)[1]) for island in trio.islands}
    assert len(losses) == 1, f"the islands ended with different weights: {losses}"
    return losses.pop()


def soak(corpus, minutes, pace):
    """Returns the steps taken by all islands together. Island 2 is never restarted, to show any leak."""
    chance, total = random.Random(0), round(minutes * 60 / pace)
    with Trio("skerry", corpus, [pace] * 3, total) as trio:
        trio.reach(1)
        began, lives, memory, struck = time.monotonic(), set(trio.islands), [], 0
        while (
            max(steps(island)[-1][0] for island in trio.islands if steps(island))
            < total - 2 * INTERVAL / pace
        ):
            struck += 1
            time.sleep(max(0, began + struck * INTERVAL - time.monotonic()))
            assert not any(island.status for island in trio.islands), [i.output[-2000:] for i in trio.islands]
            memory.append(_megabytes(trio.hosts[2]))
            kind = chance.choice(FAULTS)
            index = chance.randrange(2 if kind in FAULTS[:2] else 3)
            print(
                f"{time.monotonic() - began:5.0f} s  {kind} of island {index}; {memory[-1]:.0f} MB",
                flush=True,
            )
            _strike(trio, kind, index)
            lives.update(trio.islands)
        loss = _final_loss(trio, 600)
        seconds = max(steps(island)[-1][2] for island in trio.islands) - began
    taken, third = sum(len(steps(life)) for life in lives), max(1, len(memory) // 3)
    print(
        f"{struck} faults in {seconds:.0f} s: {taken} steps, "
        f"{taken * pace / (3 * seconds):.1%} useful time, loss {loss}"
    )
    thirds = [round(statistics.median(memory[i * third :][:third])) for i in range(3)]
    print(f"memory of island 2 by thirds: {thirds} MB")
    return taken


def calm(corpus, taken, pace):
    with Trio("skerry", corpus, [pace] * 3, round(taken / 3)) as trio:
        loss = _final_loss(trio, 3 * taken * pace + 600)
    print(f"calm: {sum(len(steps(island)) for island in trio.islands)} steps, loss {loss}")
