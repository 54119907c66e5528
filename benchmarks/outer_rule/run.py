"""Trains a case in one process: Skerry on simulated islands, and the baselines that need no network."""

import contextlib
from unittest import mock

import torch

from benchmarks.outer_rule.simulation import Islands
from benchmarks.outer_rule.stack import Stack
from benchmarks.training import Record, Result, count_trained, validate
from skerry.outer import rule

STAGES = {
    "flattening": {"_LIMIT": 0.0},
    "lengthening": {"_gain": lambda *_: 1.0},
    "overshoot": {"_DOUBT": -2.0, "_OVERSHOOT": -3.0},
    "tuning": {"_TUNING": -2.0, "_REMAKING": -1.0},
}
"""What `without=NAME` changes in the rule, to switch that stage off."""


class Nesterov:
    """An outer step on a single model, which gains by itself."""

    def __init__(self, model, every, lr, momentum):
        self._weights, self._every, self._steps = list(model.parameters()), every, 0
        self._slow = [weight.detach().clone() for weight in self._weights]
        self._optimizer = torch.optim.SGD(self._slow, lr, momentum, nesterov=True)

    @torch.no_grad()
    def step(self):
        self._steps += 1
        if self._steps % self._every == 0:
            for slow, weight in zip(self._slow, self._weights, strict=True):
                slow.grad = slow - weight
            self._optimizer.step()
            for slow, weight in zip(self._slow, self._weights, strict=True):
                weight.copy_(slow)


def simulate(case, work, late=2):
    """DDP is one model on all the islands' batches, and "lone" is the first island by itself."""
    apart, chosen = case.method == "skerry", case.chosen()
    stack = Stack(work.model, case.islands if apart else 1, work.compiled)
    optimizers, losses = case.optimizers(stack.models), []
    generators = [case.generator(index) for index in range(1 if case.method == "lone" else case.islands)]
    outer = Islands(stack.models, *case.for_skerry(), late, case.schedule()) if apart else None
    average = outer.average_gradients if apart and outer.exchanges else None
    if case.method == "nesterov":
        outer = Nesterov(stack.models[0], **chosen)
    changes = STAGES.get(chosen.get("without"))
    with mock.patch.multiple(rule, **changes) if changes else contextlib.nullcontext():
        for step in range(case.steps):
            batches = [work.sample(case.batch, own, index) for index, own in enumerate(generators)]
            joined = batches if apart else [[torch.cat(parts) for parts in zip(*batches, strict=True)]]
            losses.append(round(stack.backward(joined, average), 4))
            case.optimize(optimizers, step)
            if outer:
                outer.step()
        if apart:
            outer.finish()
    record = Record(losses, [], 0.0, validate(stack.models[0], work.held_out), count_trained(work.model))
    return Result(case, [record], [round(outer.sent)] if apart else [])
