"""A model's tensors by name and position, whatever wraps or shards it."""

import sys
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from skerry.compress.layout import Box, Spec
from skerry.errors import SetupError
from skerry.link.bundle import dtype_name

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_EDGE_ROWS = 1024
"""A larger vocabulary has many rare words, which learn slowly and so gain from bold steps."""


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, which takes a second: if nobody has, the value cannot be of its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_sharded(tensor: Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, with its real parameters in place."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            break
    module: Any
    for module in model.modules():
        if _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # An evaluation leaves gathered copies in place of the real parameters.
    return model


def plain_name(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def tensors(model: nn.Module) -> dict[str, tuple[Tensor, Spec]]:
    """Parameters, then the buffers that a state dict would hold. Tied ones count once."""
    model = unwrap(model)
    found: dict[str, tuple[Tensor, Any]] = {}
    for name, parameter in model.named_parameters():
        found[plain_name(name)] = (parameter, "trainable" if parameter.requires_grad else "frozen")
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            found[plain_name(name)] = (buffer, "buffer")
    specs = {name: (tensor, _spec(name, tensor, kind)) for name, (tensor, kind) in found.items()}
    edges = _edges(model)
    return {
        name: (tensor, replace(spec, edge=id(tensor) in edges and len(tensor) <= _EDGE_ROWS))
        for name, (tensor, spec) in specs.items()
    }


def _edges(model: nn.Module) -> set[int]:
    """The ids of the embedding tables, and of the last matrix unless it has a hidden layer's shape."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    others = [weight for weight in model.parameters() if weight.dim() > 1 and id(weight) not in tables]
    if others and all(weight.shape != others[-1].shape for weight in others[:-1]):
        return {*tables, id(others[-1])}
    return tables


def _spec(name: str, tensor: Tensor, kind: Any) -> Spec:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise SetupError(f"{name} has no values yet. Build DiLoCo after the model's weights are initialised.")
    if tensor.layout != torch.strided or (kind == "trainable" and not tensor.is_floating_point()):
        raise SetupError(
            f"{name} is {tensor.layout}, {tensor.dtype}. DiLoCo trains dense, real tensors only."
        )
    if kind == "buffer" and local(tensor).shape != tensor.shape:
        raise SetupError(f"The buffer {name} is sharded. Keep buffers whole, or make it a frozen parameter.")
    widened = kind == "trainable" or (kind == "buffer" and tensor.is_floating_point() and tensor.itemsize < 4)
    return Spec(name, tuple(tensor.shape), kind, "float32" if widened else dtype_name(tensor.dtype))


def local(tensor: Any) -> Tensor:
    """This rank's values, writable in place."""
    part: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part.detach()


def whole(tensor: Any) -> Tensor:
    """All the values. Every rank must call this for a sharded tensor."""
    with torch.no_grad():
        values: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return values.detach()


def box(tensor: Any, index: int = 0) -> Box:
    """Where this rank's values lie in the whole."""
    if local(tensor).shape == tensor.shape:
        return Box(index)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box(index, tuple(offset), tuple(local(tensor).shape))


def describe(model: nn.Module, ranks: int) -> str:
    """The island's shape, for people."""
    if any(_is_instance(m, "torch.distributed.fsdp", "FullyShardedDataParallel") for m in model.modules()):
        raise SetupError("FullyShardedDataParallel hides parameters' names. Shard with fully_shard (FSDP2).")
    parameters = list(model.parameters())
    style = ["FSDP2" if any(map(is_sharded, parameters)) else "DDP"] if ranks > 1 else []
    device = parameters[0].device.type if parameters else "cpu"
    return ", ".join([f"{ranks} rank{'s' * (ranks > 1)}", *style, device])
