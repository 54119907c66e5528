"""Progress for a person: a live panel on a terminal, and plain lines anywhere else."""

import contextlib
import math
import sys
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from skerry.log import printable
from skerry.trainer.metrics import Line, Sink

PLAIN_SECONDS = 5
MAX_ROWS = 12
_CURVE = 40


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"


class View:
    """What the lines so far add up to."""

    def __init__(self) -> None:
        self._start: Line = {}
        self._train: Line = {}
        self._val_loss = "-"
        self._curve: dict[int, float] = {}
        self._printed = -math.inf

    def add(self, line: Line) -> None:
        if line["kind"] == "start":
            self._start = line
        elif line["kind"] == "eval":
            self._val_loss = _number(line["val_loss"])
        elif line["kind"] == "train":
            self._train = line
            if line["loss"]:
                self._curve[(line["step"] - 1) * _CURVE // self._start["steps"]] = math.log(line["loss"])

    def plain(self, line: Line) -> str | None:
        step = f"step {line['step']}/{self._start['steps']}"
        if line["kind"] == "eval":
            return f"{step}  val_loss {self._val_loss}"
        if line["kind"] != "train" or line["seconds"] < self._printed + PLAIN_SECONDS:
            return None
        self._printed = line["seconds"]
        parts = [step, f"loss {_number(line['loss'])}", f"{line['tokens_per_second']:,.0f} tokens/s"]
        if len(line["islands"]) > 1:
            parts += f"{len(line['islands'])} islands", f"round {line['round']}", f"busy {line['busy']:.0%}"
            parts.append(f"sent {decimal(line['sent_bytes'])}")
        return "  ".join([*parts, self._left()])

    def panel(self, *, unicode: bool) -> Group:
        line, steps = self._train, self._start["steps"]
        if not line:
            return Group(Text("Taking the first steps", style="dim"))
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            ProgressBar(steps, line["step"], width=_CURVE), f"step {line['step']}/{steps}", self._left()
        )
        bar.add_row(
            Text(self._sparkline() if unicode else "", style="cyan"),
            f"loss {_number(line['loss'])}",
            f"val_loss {self._val_loss}",
        )
        pace = f"{line['tokens_per_second']:,.0f} tokens/s, learning rate {line['lr']:.1e}"
        if len(line["islands"]) < 2:
            return Group(bar, Text(pace, style="dim"))
        return Group(bar, Text(f"{pace}, round {line['round']}", style="dim"), Text(), self._islands())

    def _islands(self) -> Table:
        islands = self._train["islands"]
        hidden = len(islands) - MAX_ROWS
        table = Table(box=None, pad_edge=False, caption=f"and {hidden} more" if hidden > 0 else None)
        for title in ("island", "shape", "step", "ms/step", "busy", "sent", "received"):
            table.add_column(title, justify="left" if title in ("island", "shape") else "right", no_wrap=True)
        for island in islands[:MAX_ROWS]:
            table.add_row(
                Text(printable(island["name"])[:24]),
                Text(printable(island["shape"])[:24]),
                str(island["steps"]),
                f"{island['step_seconds'] * 1000:,.0f}",
                f"{island['busy']:.0%}",
                decimal(island["sent_bytes"]),
                decimal(island["received_bytes"]),
            )
        return table

    def _sparkline(self) -> str:
        if not self._curve:
            return ""
        low, high = min(self._curve.values()), max(self._curve.values())
        marks, level = [], None
        for place in range(min(max(self._curve) + 1, _CURVE)):
            level = self._curve.get(place, level)
            marks.append(" " if level is None else "▁▂▃▄▅▆▇█"[round(7 * (level - low) / (high - low or 1))])
        return "".join(marks)

    def _left(self) -> str:
        line, start = self._train, self._start
        pace = (line["seconds"] - start["seconds"]) / max(line["step"] - start["step"], 1)
        return f"{timedelta(seconds=round(pace * max(start['steps'] - line['step'], 0)))} left"


@contextlib.contextmanager
def display() -> Iterator[Sink]:
    view, console = View(), Console()

    def print_line(line: Line) -> None:
        view.add(line)
        if text := view.plain(line):
            print(text, flush=True)

    def redraw(line: Line) -> None:
        view.add(line)
        live.update(view.panel(unicode=not console.options.ascii_only), refresh=True)

    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield print_line
        return
    with Live(console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        yield redraw
