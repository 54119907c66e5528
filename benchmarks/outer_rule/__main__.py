"""The loss under a method's settings, from a simulation in one process. The small works take under a minute.

Each is compared with DDP at the same learning rate.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.outer_rule.run import STAGES, simulate
from benchmarks.slow_link.report import fewer_bytes
from benchmarks.training import Case
from benchmarks.works import WORKS

PLAYS = Case("plays", "ddp", lr=0.002, steps=2000, batch=16)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.outer_rule", description=__doc__)
    parser.add_argument("corpus", type=Path, help="tinyshakespeare.txt, from Andrej Karpathy's char-rnn")
    examples = f"like 'every=56 flatten=False', or without= one of {', '.join(STAGES)}"
    parser.add_argument("tries", nargs="*", default=[""], help=examples)
    parser.add_argument("--work", choices=WORKS, default=PLAYS.work)
    parser.add_argument("--optimizer", choices=("adamw", "muon"), default=PLAYS.optimizer)
    for name in ("lr", "steps", "batch", "islands", "seed"):
        parser.add_argument(f"--{name}", type=type(getattr(PLAYS, name)), default=getattr(PLAYS, name))
    parser.add_argument("--late", type=int, default=2, help="steps that a round is in flight")
    given = vars(parser.parse_intermixed_args())
    corpus, tries, late = (given.pop(name) for name in ("corpus", "tries", "late"))
    torch.set_num_threads(1)
    ddp = replace(PLAYS, **given)
    cases = [replace(ddp, method="skerry", settings=settings) for settings in tries]
    for case in cases:
        case.for_skerry()  # A mistake should show before the first run.
    baseline = simulate(ddp, ddp.prepare(corpus)).records[0].validation_loss
    print(f"DDP: loss {baseline:.4f}", flush=True)
    for case in cases:
        result = simulate(case, case.prepare(corpus), late)
        loss = result.records[0].validation_loss
        against = f"{loss / baseline - 1:+.1%}, with {fewer_bytes([result]):,.0f} times fewer bytes"
        print(f"{case.settings or 'Defaults'}: loss {loss:.4f}, {against}", flush=True)


if __name__ == "__main__":
    main()
