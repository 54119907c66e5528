"""The objects in `state`: lent to joiners, kept in time with the clock, and cleared after a bad update."""

import contextlib
import json
import warnings
from collections.abc import Mapping
from typing import IO, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from skerry.diloco import model as models
from skerry.diloco.crew import Crew, SharedBundle
from skerry.errors import SetupError
from skerry.link import bundle
from skerry.log import log


def by_name(state: Any) -> dict[str, Any]:
    """Accepts a mapping, a list or a single object."""
    if isinstance(state, Mapping):
        named = {str(name): thing for name, thing in state.items()}
    else:
        things = state if isinstance(state, list | tuple) else [] if state is None else [state]
        named = {str(index): thing for index, thing in enumerate(things)}
    for name, thing in named.items():
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise SetupError(
                f"state[{name!r}] is a {type(thing).__name__}, with no state_dict() or load_state_dict(). "
                'Pass the objects themselves, as in state={"optimizer": optimizer}.'
            )
    return named


class _Loan(SharedBundle):
    def fill(self, key: str, target: Tensor) -> Tensor:
        values, local = self.read(key), models.local(target)
        if local.numel():
            local.copy_(values[models.box(target).slices])
        return target


class Companions:
    def __init__(self, model: nn.Module, state: dict[str, Any], crew: Crew) -> None:
        self._model, self._state, self._crew = model, state, crew

    def __bool__(self) -> bool:
        return bool(self._state)

    def lend(self, steps: int) -> IO[bytes] | None:
        """A bundle on rank 0, with whole tensors under their parameters' names, for any shape to take."""
        from skerry.checkpoint import contents

        writer = bundle.Writer() if self._crew.rank == 0 else None
        tensors: dict[str, Tensor] = {}

        def store(path: str, tensor: Tensor) -> str:
            tensors[key := f"{len(tensors)} {path}"] = tensor
            return key

        problem = None
        try:
            trees = contents.encode_state(self._model, self._state, store, store)
        except SetupError as error:
            trees, problem = {}, error
        # A full disk on rank 0 must not take it out of step with the others.
        for key, tensor in tensors.items():
            values = models.whole(tensor)
            try:
                if writer and not problem:
                    writer.add(key, values)
            except SetupError as error:
                problem = error
        if writer and problem:
            log.warning("A joiner must do without this island's `state`. %s", problem)
        elif writer:
            with contextlib.suppress(SetupError):
                return writer.finish(json.dumps([steps, trees]).encode())
        return None

    def take(self, file: IO[bytes] | None) -> int:
        """Loads what another island lent, and returns the step that it belongs to."""
        from skerry.checkpoint import contents

        loan = _Loan(self._crew, bundle.Reader(file) if file else None)
        steps, trees = json.loads(loan.note)
        try:
            contents.load_state(loan, trees, self._model, self._state)
        except (SetupError, RuntimeError, ValueError, KeyError) as error:
            raise SetupError(
                f"The `state` that the run lent does not fit this island's: {error} "
                "Pass the same kinds of objects, under the same names, on every island."
            ) from error
        return int(steps)

    def skip(self, steps: int) -> None:
        """Moves learning-rate schedules over steps that this island did not take."""
        for thing in self._state.values():
            schedule = getattr(thing, "scheduler", thing)  # accelerate wraps them.
            if isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau):
                # They warn of steps without the optimizer's, and OneCycleLR raises at its end.
                with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
                    for _ in range(steps):
                        schedule.step()

    def forget(self) -> None:
        """Clears the optimizers' moments, which a bad gradient would poison for ever."""
        for thing in self._state.values():
            if isinstance(thing, Optimizer):
                thing.state.clear()
