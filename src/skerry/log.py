"""The `skerry` logger, and text from elsewhere made safe to print."""

import logging
import os
import sys

from skerry.errors import SetupError

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")

log = logging.getLogger("skerry")


class _Stderr(logging.Handler):
    """Looks standard error up at each line, so that a live display can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        try:
            sys.stderr.write(f"skerry: {label}{self.format(record)}\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)


def configure() -> None:
    """Applies SKERRY_LOG_LEVEL, and prints to standard error unless the program has its own handlers."""
    level = os.environ.get("SKERRY_LOG_LEVEL", "").strip().upper()
    if level and level not in (*LEVELS, "WARN"):
        raise SetupError(f"SKERRY_LOG_LEVEL is {level!r}. Use one of {', '.join(LEVELS)}.")
    if level or log.level == logging.NOTSET:
        log.setLevel(level or "INFO")
    if not log.hasHandlers():
        log.addHandler(_Stderr())
        log.propagate = False


def printable(text: str) -> str:
    """Escapes control characters, so that text from another machine cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
