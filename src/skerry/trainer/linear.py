"""A linear layer that is faster on AMD processors with AVX-512, and the stock one everywhere else.

torch gives fp32 products to MKL, which runs at about half speed there. oneDNN, also part of torch, does not.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, by the operator that torch.compile uses on CPUs."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return result


@functools.cache
def _onednn_is_better() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_f"):
        return False
    try:  # The operator is not public, so another torch may lack it or mean something else by it.
        x = torch.arange(6.0, device="cpu").view(2, 3)
        return torch.equal(_product(x.T, x.T), x.T @ x)
    except (AttributeError, RuntimeError):
        return False


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _product(gradient, weight.T), _product(gradient.flatten(0, -2).T, x.flatten(0, -2).T)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        plain = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
        if plain and x.is_cpu and x.dtype == torch.float32 and _onednn_is_better():
            result: Tensor = OneDnnLinear.apply(x, self.weight)
            return result
        return super().forward(x)
