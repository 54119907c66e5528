"""python -m benchmarks.faults TEXT [--torchft FOLDER]     the survivors' pauses, and a slow island
python -m benchmarks.faults TEXT --soak MINUTES          a fault every 30 s, and then a calm run

Needs root. FOLDER is where `pip install --target` put torchft and what it needs.
"""

import argparse
import os
import signal
import time

from benchmarks.faults import soak
from benchmarks.faults.trio import Trio, busy, longest_pause

PACE = 0.1
STRIKE_AT = 201
"""Just after a round's end under both libraries, so that the fault meets a transfer."""


def kill(trio, index):
    for pid in trio.hosts[index].pids():
        os.kill(pid, signal.SIGKILL)


def partition(trio, index):
    trio.hosts[index].unplug()
    time.sleep(80)
    trio.hosts[index].plug()


CASES = {
    "kill -9 of an island": (kill, 2, 25),
    "kill -9 of the coordinator's host": (kill, 0, 80),
    "silent partition of 80 s": (partition, 2, 25),
    "one island three times slower": (None, 2, 70),
}


def measure(tool, case, arguments):
    strike, victim, watch = CASES[case]
    paces = [PACE, PACE, PACE if strike else 3 * PACE]
    with Trio(tool, arguments.text, paces, torchft_path=arguments.torchft) as trio:
        others = [island for index, island in enumerate(trio.islands) if index != victim]
        if not strike:
            trio.reach(2)
            since = time.monotonic()
            time.sleep(watch)
            return f"the fast ones are {min(busy(island, since, PACE) for island in others):.1%} busy"
        trio.reach(STRIKE_AT - 2)
        time.sleep(2 * PACE)
        since = time.monotonic()
        strike(trio, victim)
        time.sleep(watch)
        if ended := [island for island in others if island.status is not None]:
            return f"{len(ended)} of the 2 survivors exit"
        outcome = f"longest pause {max(longest_pause(island, since, PACE) for island in others):.2f} s"
        if strike is partition:
            outcome += "; the cut island " + ("lives on" if trio.islands[victim].status is None else "exits")
        return outcome


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("text")
    parser.add_argument("--torchft")
    parser.add_argument("--soak", type=float)
    parser.add_argument("--only", default="", help="runs the cases whose names hold this")
    arguments = parser.parse_args()
    if arguments.soak:
        return soak.calm(arguments.text, soak.soak(arguments.text, arguments.soak, PACE), PACE)
    for case in (case for case in CASES if arguments.only in case):
        for tool in ["skerry", "torchft"] if arguments.torchft else ["skerry"]:
            print(f"{case:36}{tool:9}{measure(tool, case, arguments)}", flush=True)


if __name__ == "__main__":
    main()
