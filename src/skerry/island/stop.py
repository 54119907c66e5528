"""Turns SIGTERM into a flag that the next step sees, and keeps the training loop alive until then.

Launchers signal every process of a job. If a DataLoader's workers died of that, the loop would raise before
its next step, and nothing would be saved.
"""

import functools
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType, TracebackType

from skerry.protocol.rules import Timeouts

EXIT_STATUS = 128 + signal.SIGTERM


class StopSignal:
    def __init__(self, seconds: float, rescue: Callable[[], None]) -> None:
        """The process ends `seconds` after the signal. `rescue` is called if a loader ends the loop first."""
        self.received, self.deadline = False, math.inf
        self._pid, self.seconds, self._rescue = os.getpid(), seconds, rescue
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), os._exit, [EXIT_STATUS])
        self._timer.daemon = True

    def arm(self) -> None:
        """A program's own handler is left alone."""
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
            shield_workers()

    def disarm(self) -> None:
        self._timer.cancel()
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self.received:
            self.received, self.deadline = True, time.monotonic() + self.seconds
            self._timer.start()
            # Workers older than skerry.init() die. torch would raise that at any line.
            signal.signal(signal.SIGCHLD, lambda *_: None)
            self._earlier_hook, sys.excepthook = sys.excepthook, self._hook

    def _hook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
        if any(module.startswith("torch.utils.data") for module in modules):
            self._rescue()
        self._earlier_hook(kind, error, trace)


@functools.cache
def shield_workers() -> None:
    """Has the workers that multiprocessing starts from now on outlive a SIGTERM that is not their parent's.

    They begin with the signal blocked: a spawned one takes seconds to reach any code of ours.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def shielded(process: BaseProcess) -> None:
        seconds = armed.seconds if (armed := _armed()) else Timeouts().stop
        vars(process)["run"] = functools.partial(_run, process.run, process.daemon, os.getpid(), seconds)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            del vars(process)["run"]

    if hasattr(signal, "sigwaitinfo"):
        BaseProcess.start = shielded  # type: ignore[method-assign, assignment]


def _armed() -> StopSignal | None:
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return owner if isinstance(owner, StopSignal) else None


def _run(run: Callable[[], None], daemon: bool, starter: int, seconds: float) -> None:
    """In the child. A worker is a daemon, as a loader's is, or a fork of the loop. Others are left alone."""
    worker = daemon or _armed()
    signal.pthread_sigmask(signal.SIG_BLOCK if worker else signal.SIG_UNBLOCK, [signal.SIGTERM])
    if worker:
        threading.Thread(target=_await_end, args=[starter, os.getppid(), seconds], daemon=True).start()
    run()


def _await_end(starter: int, parent: int, seconds: float) -> None:
    """SIGTERM from its starter ends a worker at once, and from anyone else when time is up."""
    info: signal.struct_siginfo | None = signal.sigwaitinfo([signal.SIGTERM])
    deadline = time.monotonic() + seconds
    while not (info and info.si_pid == starter) and os.getppid() == parent and time.monotonic() < deadline:
        info = signal.sigtimedwait([signal.SIGTERM], 0.5)
    os._exit(0)  # As torch's own handler does.


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
