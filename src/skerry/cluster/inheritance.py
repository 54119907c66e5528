"""The variables that init() exports, and how a child process sees past them."""

import os
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from skerry.cluster.launchers import detect
from skerry.cluster.placement import Placement

RECORD = "SKERRY_EXPORTED"
_PLACE = ("RANK", "WORLD_SIZE", "MASTER_PORT")


class _Record(msgspec.Struct):
    pid: int
    claim: str
    changes: dict[str, tuple[str | None, str]]
    """Each variable's value before and after."""


def _claim(placement: Placement) -> str:
    return f"{placement.launcher} {placement.rank}/{placement.world_size} {placement.master_port}"


def _record(environ: Mapping[str, str]) -> _Record | None:
    try:
        return msgspec.json.decode(environ.get(RECORD, ""), type=_Record)
    except msgspec.DecodeError:
        return None


def _untouched(record: _Record, environ: Mapping[str, str]) -> bool:
    return all(environ.get(name) == record.changes[name][1] for name in _PLACE if name in record.changes)


def before_init(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables as they were before this process, or an ancestor, called init()."""
    restored = {name: value for name, value in environ.items() if name != RECORD}
    if record := _record(environ):
        for name, (before, after) in record.changes.items():
            # A launcher that started since may have set some to the same values, and meant them.
            if restored.get(name) == after and (_untouched(record, environ) or name.endswith("_IFNAME")):
                del restored[name]
                restored |= {} if before is None else {name: before}
    return restored


def locate(environ: Mapping[str, str], arguments: Mapping[str, str] | None = None) -> Placement:
    """Like detect(), but a rank's child is a process on its own, and not that rank a second time."""
    placement, record = detect({**before_init(environ), **(arguments or {})}), _record(environ)
    inherited = record and record.pid != os.getpid() and _untouched(record, environ)
    if record and inherited and record.claim == _claim(placement) and not arguments:
        alone = detect({})
        return replace(alone, sources=dict.fromkeys(alone.sources, "the child of a rank"))
    return placement


def export(values: Mapping[str, str], placement: Placement) -> None:
    before, earlier = before_init(os.environ), _record(os.environ)
    # A child that runs alone keeps its ancestor's claim, which its own children would otherwise take up.
    alone = earlier and placement.sources.get("rank") == "the child of a rank"
    claim = earlier.claim if earlier and alone else _claim(placement)
    record = _Record(os.getpid(), claim, {name: (before.get(name), new) for name, new in values.items()})
    os.environ.update(values)
    os.environ[RECORD] = msgspec.json.encode(record).decode()
