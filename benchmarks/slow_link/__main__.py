"""Runs the cases that have no result yet, then prints the table and draws the picture."""

import argparse
import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec
import torch

from benchmarks.outer_rule.run import simulate
from benchmarks.slow_link import picture, report
from benchmarks.slow_link.cases import GROUPS
from benchmarks.slow_link.hosts import run_case
from benchmarks.training import Result
from benchmarks.works import missing_for
from skerry.bootstrap.resources import gpu_names
from testbed.network import missing_for_network


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("corpus", type=Path, help="tinyshakespeare.txt, from Andrej Karpathy's char-rnn")
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=list(GROUPS), help="none: only report")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for cases' names")
    parser.add_argument("--results", type=Path, default=Path("out/slow-link"), help="one file for each case")
    parser.add_argument("--picture", type=Path, help="default: slow-link.png among the results")
    parser.add_argument("--torchft", type=Path, default=Path("out/torchft"), help="where it is installed")
    arguments = parser.parse_args()
    if not arguments.corpus.is_file():
        parser.error(f"{arguments.corpus} is not a file")
    return arguments


def obstacle(case, torchft):
    """Why the case cannot run here, or None."""
    if case.method == "torchft" and not PathFinder.find_spec("torchft", [str(torchft), *sys.path]):
        return f"torchft is not in {torchft}; docs/performance.md says how to install it"
    if case.device == "cuda" and not gpu_names(os.environ):
        return "it needs a GPU"
    if case.link != "simulated" and (missing := missing_for_network()):
        return f"it needs {missing}"
    return missing_for(case.work)


def run(case, corpus, torchft):
    if case.link == "simulated":
        return simulate(case, case.prepare(corpus))
    return run_case(case, corpus, torchft.resolve())


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    arguments.results.mkdir(parents=True, exist_ok=True)
    for case in (case for group in arguments.groups for case in GROUPS[group]):
        file = arguments.results / f"{case.name}.json"
        if file.exists() or not arguments.only.search(case.name):
            continue
        if reason := obstacle(case, arguments.torchft):
            print(f"Skipping {case.name}: {reason}.", flush=True)
            continue
        print(f"Running {case.name}", flush=True)
        file.write_bytes(msgspec.json.encode(run(case, arguments.corpus, arguments.torchft)))

    files = sorted(arguments.results.glob("*.json"))
    results = [msgspec.json.decode(file.read_bytes(), type=Result) for file in files]
    print(report.table(results))
    picture.draw(results, arguments.picture or arguments.results / "slow-link.png")


if __name__ == "__main__":
    main()
