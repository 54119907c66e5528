"""The one thread that touches tensors, so that arithmetic never delays a heartbeat."""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from skerry.compress.layout import Recipe

if TYPE_CHECKING:
    from skerry.link.replica import Replica

_Result = TypeVar("_Result")

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
"""Gives freed memory back to the system, where glibc would keep it."""


class Worker:
    """Runs jobs on the replica in order, and reports their results in that order."""

    _replica: "Replica"

    def __init__(self, crashed: Callable[[BaseException], None]) -> None:
        self._crashed = crashed
        self._thread = ThreadPoolExecutor(1, "replica")

    def prepare(self, recipe: Recipe) -> None:
        def build() -> None:
            # Importing torch takes seconds, which the process spends connecting meanwhile.
            from skerry.link.replica import Replica

            self._replica = Replica(recipe)

        self._submit(build)

    def run(
        self, job: Callable[["Replica"], _Result], then: Callable[[_Result], object] | None = None
    ) -> asyncio.Future[_Result]:
        return self._submit(lambda: job(self._replica), then)

    def _submit(
        self, job: Callable[[], _Result], then: Callable[[_Result], object] | None = None
    ) -> asyncio.Future[_Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Result] = loop.create_future()

        def report(result: _Result) -> None:
            if then:
                then(result)
            if not future.done():
                future.set_result(result)

        def work() -> None:
            try:
                loop.call_soon_threadsafe(report, job())
                _trim_heap(0)
            except Exception as error:  # noqa: BLE001 (ends the process, with this as the reason)
                loop.call_soon_threadsafe(self._crashed, error)

        self._thread.submit(work)
        return future
