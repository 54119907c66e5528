"""Many islands' models, trained side by side in one process."""

import copy

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel


class Stack:
    """Copies of a model whose tensors are slices of stacked ones, so that one call has all the gradients."""

    def __init__(self, model, count, compiled):
        self.models = nn.ModuleList(copy.deepcopy(model) for _ in range(count))
        self._template = model if compiled else None
        if compiled:
            self._weights = {n: torch.stack([p.detach()] * count) for n, p in model.named_parameters()}
            self._gradients = {name: torch.zeros_like(stacked) for name, stacked in self._weights.items()}
            for index, own in enumerate(self.models):
                for name, weight in own.named_parameters():
                    weight.data, weight.grad = self._weights[name][index], self._gradients[name][index]

    def backward(self, batches):
        """Gives each model the gradient of its own batch, clipped to a norm of 1. Returns the mean loss."""
        if self._template:
            stacked = [torch.stack(parts) for parts in zip(*batches, strict=True)]
            with sdpa_kernel(SDPBackend.MATH):
                return _backward(self._template, self._weights, self._gradients, stacked).item()
        total = 0.0
        for model, batch in zip(self.models, batches, strict=True):
            model.zero_grad()
            (loss := model(*batch)).backward()
            total += loss.item()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        return total / len(batches)


@torch.compile(dynamic=False, recompile_limit=100, options={"pattern_matcher": False})
def _backward(model, weights, gradients, batches):
    def clipped(own, *batch):
        found, loss = grad_and_value(lambda values: functional_call(model, values, batch))(own)
        norm = sum(part.square().sum() for part in found.values()).sqrt()
        return {name: part / norm.clamp(min=1) for name, part in found.items()}, loss

    found, losses = vmap(clipped)(weights, *batches)
    for name, part in found.items():
        gradients[name].copy_(part)
    return losses.mean()
