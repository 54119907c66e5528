"""metrics.jsonl and summary.json. docs/trainer.md lists their fields."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

import skerry
from skerry.log import log
from skerry.trainer.folder import METRICS, SUMMARY, write_json

VERSION = 1

Line = dict[str, Any]
Sink = Callable[[Line], None]


class Metrics:
    """Writes each line to the file, and hands it to the sinks. Only an island's rank 0 has one."""

    def __init__(self, folder: Path, diloco: skerry.DiLoCo, sinks: Sequence[Sink], started: float) -> None:
        self._folder, self._diloco, self._sinks = folder, diloco, sinks
        self._started = started - _cut_back(folder / METRICS, diloco.steps)
        self._began = self._last = time.monotonic()
        self._tokens, self._islands, self._warned = 0, 1, False
        self._loss: float | None = None
        self._events: set[Any] = set()

    def start(self, *, steps: int, model: str, parameters: int) -> None:
        if self._diloco.steps < steps:
            (self._folder / SUMMARY).unlink(missing_ok=True)
        self._about = {"island": self._diloco.status().me.name, "model": model, "parameters": parameters}
        self._write("start", steps=steps, resumed_from=self._diloco.resumed_from, **self._about)
        self._status()

    def train(self, *, loss: float, lr: float, grad_norm: float, tokens: int) -> None:
        status, now = self._status(), time.monotonic()
        self._write(
            "train",
            loss=loss,
            lr=lr,
            grad_norm=grad_norm,
            tokens_per_second=round(tokens / (now - self._last), 1),
            round=status.round,
            busy=status.me.busy,
            sent_bytes=status.me.sent_bytes,
            received_bytes=status.me.received_bytes,
            islands=msgspec.to_builtins(status.islands),
        )
        self._last, self._loss = now, loss
        self._tokens += tokens

    def evaluation(self, val_loss: float) -> None:
        self._write("eval", val_loss=val_loss)

    def finish(self, val_loss: float, **facts: Any) -> None:
        status, trained = self._status(), self._last - self._began
        self._write("eval", val_loss=val_loss, final=True)
        summary = {
            "version": VERSION,
            "steps": self._diloco.steps,
            "val_loss": val_loss,
            "train_loss": self._loss,
            "resumed_from": self._diloco.resumed_from,
            "seconds": round(time.monotonic() - self._started, 3),
            "train_seconds": round(trained, 3),
            "tokens": self._tokens,
            "tokens_per_second": round(self._tokens / trained, 1) if self._tokens else 0.0,
            "sent_bytes": status.me.sent_bytes,
            "received_bytes": status.me.received_bytes,
            "busy": status.me.busy,
            "rounds": status.round,
            "islands": self._islands,
        }
        if not self._tokens:  # A finished run was started again: keep the figures of its training.
            with contextlib.suppress(OSError, ValueError):
                earlier = json.loads((self._folder / SUMMARY).read_bytes())
                summary |= earlier | {key: summary[key] for key in ("steps", "val_loss", "resumed_from")}
        try:
            write_json(self._folder / SUMMARY, summary | self._about | facts)
        except OSError as error:
            raise skerry.SetupError(f"Cannot write {self._folder / SUMMARY}: {error}.") from None

    def _status(self) -> Any:
        """Also writes a line for each event that is new."""
        status = self._diloco.status()
        self._islands = max(self._islands, len(status.islands))
        for event in status.events:
            if event not in self._events:
                self._events.add(event)
                about = {"island": event.island, "reason": event.reason, "round": event.round}
                self._write("event", event=event.kind, at_step=event.step, **about)
        return status

    def _write(self, kind: str, **fields: Any) -> None:
        line = {
            "version": VERSION,
            "kind": kind,
            "step": self._diloco.steps,
            "time": round(time.time(), 3),
            "seconds": round(time.monotonic() - self._started, 3),
        }
        line |= {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        try:
            _append(self._folder / METRICS, msgspec.json.encode(line) + b"\n")
        except OSError as error:
            if not self._warned:
                log.warning(f"Cannot write {self._folder / METRICS}: {error}. Training goes on.")
            self._warned = True
        for sink in self._sinks:
            sink(line)


def _append(path: Path, content: bytes) -> None:
    """One system call, so that kill -9 leaves whole lines. So does a full disk."""
    with path.open("ab", buffering=0) as stream:
        size = stream.tell()
        if stream.write(content) != len(content):
            stream.truncate(size)
            raise OSError("the disk is full")


def _cut_back(path: Path, step: int) -> float:
    """Drops the lines of steps that will be trained again, and returns the seconds up to the rest."""
    size, seconds = 0, 0.0
    with contextlib.suppress(FileNotFoundError):
        with path.open("rb") as stream, contextlib.suppress(ValueError, LookupError, TypeError):
            for text in stream:
                line = json.loads(text)
                if step == 0 or line["step"] > step or not text.endswith(b"\n"):
                    break
                size, seconds = size + len(text), float(line["seconds"])
        os.truncate(path, size)
    return seconds
