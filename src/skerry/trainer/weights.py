"""The final weights, in safetensors."""

import shutil
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

import skerry
from skerry.trainer.folder import RECORD, WEIGHTS
from skerry.trainer.model import Transformer


def whole(tensor: Any) -> Tensor:
    """A sharded tensor in one piece. All ranks must call this together."""
    result: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return result


@torch.no_grad()
def gather(module: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    """One tensor at a time, so that no GPU holds the whole model. Tied weights stay one tensor."""
    weights, gathered = {}, {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) not in gathered:
            full = whole(tensor)
            gathered[id(tensor)] = full.detach().cpu().contiguous() if keep else torch.empty(0)
        weights[name] = gathered[id(tensor)]
    return weights


def fingerprint(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(weights):
        digest.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(module: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """A Hugging Face model is saved in its own layout, so that `from_pretrained(folder)` loads it."""
    staging = folder / ".weights.partial"
    try:
        staging.mkdir(exist_ok=True)
        if isinstance(module, Transformer):
            save_file(weights, staging / WEIGHTS, metadata={"format": "pt"})
        else:
            module.save_pretrained(staging, state_dict=dict(weights), max_shard_size="10000GB")
        for file in staging.iterdir():
            shutil.copymode(folder / RECORD, file)  # safetensors would let only its owner read it.
            file.replace(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise skerry.SetupError(
            f"Cannot write the weights to {folder}: {error}. Mend that, and run the same command again "
            "to continue from the last checkpoint."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
