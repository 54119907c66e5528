"""What a checkpoint holds: the model, the objects in `state`, and random state, all by wrapper-free names."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from skerry.checkpoint import tree
from skerry.checkpoint.pieces import Part, Reader, writes
from skerry.diloco.model import local, plain_name, unwrap
from skerry.errors import SetupError
from skerry.log import log

# These choose an optimizer's kernel, which suits the device and sharding of today, not of the save.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")


class Source(Protocol):
    """Saved tensors: a checkpoint's, or those that another island lends to a joiner."""

    def describe(self, key: str, /) -> Tensor: ...

    def fill(self, key: str, target: Tensor, /) -> Tensor: ...


def capture(model: nn.Module, state: Mapping[str, Any], rank: int) -> Part:
    """This rank's part. It refers to the live tensors until it is detached."""
    model, part = unwrap(model), Part(rank)
    entries = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
    part.trees["model"] = tree.encode(entries, "model", part.store_common)
    part.trees["state"] = encode_state(model, state, part.store_common, part.store_own)
    part.trees["random"] = tree.encode(_random_state(), "random", part.store_own)
    return part


def encode_state(
    model: nn.Module, state: Mapping[str, Any], store_common: tree.Store, store_own: tree.Store
) -> dict[str, Any]:
    model, trees = unwrap(model), {}
    for name, thing in state.items():
        value = _by_name(thing, model) if isinstance(thing, Optimizer) else thing.state_dict()
        # A loader's or a generator's state may differ between ranks. These are large, and do not.
        store = store_common if isinstance(thing, Optimizer | nn.Module) else store_own
        trees[name] = {"kind": _kind(thing), "value": tree.encode(value, f"state/{name}", store)}
    return trees


def expected_sizes(part: Part, state: Mapping[str, Any]) -> list[int]:
    """Bytes in each piece of a later save, guessing two moments a parameter for an unused optimizer."""
    unused = [thing for thing in state.values() if isinstance(thing, Optimizer) and not thing.state]
    trained = [p for o in unused for p in _parameters(o) if p.requires_grad and writes(p, part.rank)]
    return [t.nbytes for t in part.tensors.values()] + [local(p).nbytes for p in trained] * 2


def add_outer(part: Part, outer: Mapping[str, Tensor]) -> None:
    part.trees["outer"] = tree.encode(outer, "outer", part.store_common)


def outer(reader: Reader) -> dict[str, Tensor]:
    return dict(tree.decode(reader.trees[0]["outer"], None, _fetcher(reader, {})))


def weights(reader: Reader) -> dict[str, Tensor]:
    return dict(tree.decode(reader.trees[0]["model"], None, _fetcher(reader, {})))


def load(reader: Reader, model: nn.Module, state: Mapping[str, Any], rank: int) -> None:
    """Loads the model and `state` in place. Nothing changes if the checkpoint is another model's."""
    model = unwrap(model)
    entries = model.state_dict()
    live = {plain_name(name): value for name, value in entries.items()}
    described = tree.decode(reader.trees[0]["model"], None, lambda key, _: reader.describe(key))
    _check_model(described, live)
    load_state(reader, reader.trees[rank % len(reader.trees)]["state"], model, state, described)

    def in_place(key: str, target: Any) -> Tensor:
        return reader.fill(key, target) if isinstance(target, Tensor) else _fetcher(reader, {})(key, None)

    loaded = tree.decode(reader.trees[0]["model"], live, in_place)
    entries.update({name: loaded[plain_name(name)] for name in entries})
    model.load_state_dict(entries)  # For extra state, and for modules whose state_dict() gives copies.


def load_state(
    reader: Source,
    saved: Mapping[str, Any],
    model: nn.Module,
    state: Mapping[str, Any],
    described: Mapping[str, Any] | None = None,
) -> None:
    """Undoes `encode_state`. `described` is the model that was saved with it, if that is known."""
    model = unwrap(model)
    for name, thing in state.items():
        if name in saved and saved[name]["kind"] != _kind(thing):
            raise SetupError(f"Its state[{name!r}] is of kind {saved[name]['kind']}, not {_kind(thing)}.")

    fetch = _fetcher(reader, {p.shape: p for p in model.parameters() if isinstance(p, DTensor)})
    for name, thing in state.items():
        if name not in saved:
            log.warning("There is no saved state[%r], so that starts afresh.", name)
        elif isinstance(thing, Optimizer):
            _load_optimizer(thing, model, reader, saved[name]["value"], described or {})
        else:
            value = tree.decode(saved[name]["value"], thing.state_dict(), fetch)
            if not isinstance(thing, torch.GradScaler) or value:  # A disabled scaler saves nothing.
                thing.load_state_dict(value)


def load_random(reader: Reader, rank: int) -> None:
    saved = tree.decode(reader.trees[rank]["random"], None, _fetcher(reader, {}))
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if "cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])


def reseed(label: str) -> None:
    """For a rank with no saved random state, which would otherwise replay the run's first steps."""
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes() + label.encode()).digest()
    seed = int.from_bytes(digest[:4], "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _kind(thing: Any) -> str:
    if not isinstance(thing, Optimizer):
        return "object"
    return type(getattr(thing, "optimizer", thing)).__name__  # accelerate wraps optimizers.


def _check_model(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    differences = [f"it lacks {name}" for name in live if name not in saved]
    differences += [f"this model lacks {name}" for name in saved if name not in live]
    differences += [
        f"{name} is {list(saved[name].shape)} there and {list(value.shape)} here"
        for name, value in live.items()
        if isinstance(value, Tensor) and isinstance(saved.get(name), Tensor)
        if value.shape != saved[name].shape
    ]
    if differences:
        more = f" (and {len(differences) - 1} more differences)" if len(differences) > 1 else ""
        raise SetupError(f"It is from a different model: {differences[0]}{more}.")


def _fetcher(reader: Source, sharded: Mapping[torch.Size, Tensor]) -> tree.Fetch:
    """Reads into new tensors, laid out like the live one or else like a sharded parameter of that shape."""

    def fetch(key: str, live: Any) -> Tensor:
        saved = reader.describe(key)
        like = live if isinstance(live, Tensor) and live.shape == saved.shape else sharded.get(saved.shape)
        if like is None:
            return reader.fill(key, torch.empty_like(saved, device="cpu"))
        return reader.fill(key, torch.empty_like(like, dtype=saved.dtype, requires_grad=False))

    return fetch


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {id(p): plain_name(name) for name, p in model.named_parameters()}
    return [names.get(id(p), f"#{index}") for index, p in enumerate(_parameters(optimizer))]


def _by_name(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """As torch's get_optimizer_state_dict, but without the dummy step that it gives an unused optimizer."""
    names, value = _names(optimizer, model), dict(optimizer.state_dict())
    value["state"] = {names[k] if isinstance(k, int) else k: v for k, v in value["state"].items()}
    value["param_groups"] = [{**g, "params": [names[i] for i in g["params"]]} for g in value["param_groups"]]
    return value


def _load_optimizer(
    optimizer: Optimizer, model: nn.Module, reader: Source, node: Any, described: Mapping[str, Any]
) -> None:
    names = _names(optimizer, model)
    parameters = dict(zip(names, _parameters(optimizer), strict=True))
    plain = _fetcher(reader, {})

    def fetch(key: str, parameter: Any) -> Tensor:
        value = plain(key, parameter)
        if isinstance(parameter, DTensor) and value.ndim and not isinstance(value, DTensor):
            mesh = parameter.device_mesh  # Factored moments, such as Adafactor's.
            return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return value

    # An unused optimizer has no state to show a layout, so each parameter stands in for its own.
    outline = tree.decode(node, None, lambda key, _: reader.describe(key))
    stand_ins = {k: _filled(v, parameters.get(k)) for k, v in outline["state"].items()}
    saved = tree.decode(node, {"state": stand_ins}, fetch)

    groups = optimizer.state_dict()["param_groups"]
    if [{names[i] for i in g["params"]} for g in groups] != [set(g["params"]) for g in saved["param_groups"]]:
        raise SetupError(f"Its {_kind(optimizer)} has other parameter groups than this one.")
    saved["param_groups"] = [
        {**theirs, **{option: ours[option] for option in _LOCAL_OPTIONS if option in ours}}
        for theirs, ours in zip(saved["param_groups"], groups, strict=True)
    ]
    moments, indices = saved["state"], {name: index for index, name in enumerate(names)}
    optimizer.load_state_dict({**saved, "state": {indices.get(k, k): v for k, v in moments.items()}})

    # torch casts moments to their parameter's type, which would round fp32 moments of bf16 weights.
    for name, parameter in parameters.items():
        if name in moments and name in described and described[name].dtype == parameter.dtype:
            current = optimizer.state[parameter]
            for key, value in moments[name].items():
                if key != "step" and isinstance(value, Tensor) and current[key].dtype != value.dtype:
                    current[key] = value.to(current[key].device)


def _filled(outline: Any, parameter: Tensor | None) -> Any:
    if isinstance(outline, dict):
        return {key: _filled(value, parameter) for key, value in outline.items()}
    if isinstance(outline, list | tuple):
        return [_filled(value, parameter) for value in outline]
    return parameter
