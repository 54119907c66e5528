"""The default method on small transformers, in seeded simulations that run the real codec and merging."""

import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.outer_rule.run import simulate
from benchmarks.slow_link.report import fewer_bytes, loss, share
from benchmarks.training import Case
from benchmarks.works import characters, python_source
from skerry.trainer.presets import Shape


def run(case, shape, text):
    torch.manual_seed(0)
    return [simulate(case, replace(characters(shape, text, held_out=32_768), compiled=False))]


def test_long_rounds_come_close_to_ddp_and_send_little():
    """Plain averaging ends about 4% above DDP. So short a run spends a fifth of its bytes in finish()."""
    text = Path(sysconfig.get_path("stdlib"), "pydoc_data/topics.py").read_bytes()[:300_000]
    work = (
        Shape("gpt", layers=2, heads=2, kv_heads=2, width=64, hidden=128, context=16),
        b" ".join(text.split()),
    )
    case = Case("prose", "skerry", lr=0.006, steps=900, batch=8, settings="fitted=160")
    islands = run(case, *work)
    assert loss(islands) < 1.015 * loss(run(replace(case, method="ddp", islands=1, batch=16), *work))
    assert fewer_bytes(islands) > 1300


def test_a_short_run_gains_from_a_second_island_by_short_rounds_and_more_by_gradients():
    work = Shape("llama", layers=2, heads=3, kv_heads=3, width=72, hidden=128, context=16), python_source()
    case = Case("code", "skerry", lr=0.006, steps=240, batch=8, optimizer="muon")
    lone, ddp = (run(replace(case, method=method), *work) for method in ("lone", "ddp"))
    rounds, gradients = (run(replace(case, settings=f"fitted={every}"), *work) for every in (12, 1))
    assert share(rounds, lone, ddp) > 0.5
    assert share(gradients, lone, ddp) > 0.85


@pytest.mark.parametrize(("optimizer", "lr"), [("muon", 0.016), ("adamw", 0.004)])
def test_a_run_with_time_for_a_turn_or_two_ends_no_worse_than_one_island(optimizer, lr):
    work = Shape("llama", layers=2, heads=3, kv_heads=3, width=72, hidden=128, context=16), python_source()
    case = Case("code", "skerry", lr=lr, steps=120, batch=8, optimizer=optimizer)
    lone = loss(run(replace(case, method="lone"), *work))
    assert loss(run(replace(case, settings="fitted=160"), *work)) < 1.003 * lone
    assert (
        loss(run(replace(case, settings="every=160"), *work)) > 1.01 * lone
    )  # A given length gets the mean.
