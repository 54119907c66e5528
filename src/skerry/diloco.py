"""The public class."""

import atexit
import contextlib
import operator
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
from msgspec.structs import replace
from torch import nn

from skerry.errors import SetupError
from skerry.island import copies
from skerry.island.connection import Connection
from skerry.island.joining import Loaded
from skerry.island.masters import Masters
from skerry.island.pace import Pace
from skerry.island.plan import Plan
from skerry.island.replica import Replica
from skerry.island.rounds import IslandParts, Rounds
from skerry.island.state import TrainingState, by_name, tried
from skerry.island.stop import EXIT_STATUS, StopSignal
from skerry.link import local, milestones
from skerry.link.run import Run, read_run, read_timeouts
from skerry.link.wire import LONGEST_LINGER
from skerry.log import configure, log
from skerry.outer.method import DEFAULT_EVERY, Method, are_defaults
from skerry.protocol.messages import Saved
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.rules import Timeouts
from skerry.protocol.status import IslandStatus, Status
from skerry.tensors.model import Model
from skerry.tensors.parts import Source
from skerry.tensors.ranks import Ranks, place

if TYPE_CHECKING:
    from skerry.checkpoint import Checkpointer, Checkpoints, Restored

STATE_FORMAT = 1
FAREWELL_SECONDS = 15.0 + LONGEST_LINGER

_UNFINISHED = (
    "The program ends without diloco.finish(). This island's last steps are not merged, and its model "
    "differs from the others'. Call finish() after the loop, and before saving the model."
)
_FAR_ALONG = (
    "This island began afresh, but joined a run that is at step %d, and took its weights. If this was to be "
    "a new experiment, islands of an old one are still running: end them, or name the run with SKERRY_RUN."
)
_PASSED_OVER = (
    "This island's %s of step %d is passed over: %s, and it goes on from there, at step %d. To take the "
    'whole run back to an earlier step, see "Going back" in docs/checkpoints.md.'
)
_NO_WEIGHTS = (
    "This state holds no weights, so the run goes on from those in the model, which DiLoCo() took from "
    "another island. Load the model's own state after building DiLoCo."
)
_EVICTED = "This island was evicted with `skerry evict`, at step %d."


class DiLoCo:
    """Merges this island's training with that of the others. Every rank makes the same calls.

    The constructor returns once the model holds the run's weights. With no GLOBAL_ADDR there is no run:
    nothing listens, and the model is never touched.

    Args:
        model: Plain, wrapped in DDP or torch.compile, or sharded with DTensors. With pipeline parallelism,
            this rank's stage or a list of them, under the whole model's names.
        every: Steps in which each weight is merged once. If this and `method` are left out, rounds are
            as short as the links and processors allow.
        state: Named objects with `state_dict()` and `load_state_dict()`, such as the optimizer and scheduler.
            Joiners receive them, and checkpoints hold them.
        method: How updates are compressed and merged.
        timeouts: How long to wait for other islands.
        checkpoints: Where and how often to save. The newest one there is loaded.
        offload: Keep the shared weights and momentum in host memory rather than on the GPU. By default they
            go there if they would take over an eighth of the GPU's memory.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        *,
        every: int | None = None,
        state: Mapping[str, Any] | None = None,
        method: Method | None = None,
        timeouts: Timeouts | None = None,
        checkpoints: "Checkpoints | None" = None,
        offload: bool | None = None,
    ) -> None:
        configure()
        adapts = are_defaults(every, method)
        every = _whole("every", DEFAULT_EVERY if every is None else every, least=1)
        self._model = Model(model)
        method = _expect("method", method or Method(), Method)
        timeouts = self._timeouts = _expect("timeouts", timeouts or read_timeouts(os.environ), Timeouts)
        _expect("offload", offload or False, bool)
        named, run = by_name(state), read_run(os.environ)
        self._shape = self._model.describe(place()[1])
        self._steps, self._finished, self._save_every = 0, False, 0
        self._resumed_from: int | None = None
        self._own = NOWHERE.continued(secrets.token_hex(7))
        """The position of an island with no run, which commits each of its steps."""
        self._pace, self._stop = Pace(timeouts, every), StopSignal(timeouts.stop, self._rescue)
        self._ranks = Ranks() if run or checkpoints is not None else None
        self._island: IslandParts | None = None
        self._rounds: Rounds | None = None
        self._link: Connection | None = None
        self._checkpointer: Checkpointer | None = None
        if (ranks := self._ranks) is None:
            return
        with self._closing_on_error():
            named = tried(named, self._model, ranks)
            masters = Masters(self._model, named)
            if run:
                ranks.together(lambda: self._model.train_with(named))
            link = self._link = Connection(ranks) if run else None
            plan = Plan.of_model(self._model, ranks, every, method, adapts) if run else None
            if run and ranks.size > 1:
                copies.hashes_of(self._model, ranks, trainable=True)
            restored = None if checkpoints is None else self._resume(checkpoints, named, run, every, ranks)
            saved = restored.reader if restored else None
            if restored:
                masters.loaded()
                self._own = restored.position.continued(self._own.run)
            if run and link and plan:
                replica = Replica(plan, self._model, ranks, offload, masters)
                others = TrainingState(self._model, named, ranks, masters)
                self._island = IslandParts(
                    self._model, ranks, link, replica, others, self._pace, self._stop, self._save
                )
                storage = (True, self._checkpointer.local_folder) if self._checkpointer else (False, "")
                facts = (self._shape, self._steps, bool(named), *storage, self._model.precision())
                history = (restored.position, restored.deleted) if restored else (NOWHERE, NOWHERE)
                self._join(self._island, local.Start(run, timeouts, plan.run_spec, *facts, *history), saved)
                atexit.register(self._at_exit)
                milestones.reach(milestones.JOINED)
        self._stop.arm()

    @property
    def steps(self) -> int:
        """The run's clock. It rises by one a step, and jumps on an island that joins late or falls behind."""
        return self._rounds.work.steps if self._rounds else self._steps

    @property
    def resumed_from(self) -> int | None:
        """The step of the checkpoint that this island, or the run that it helped to start, went on from."""
        return self._resumed_from

    def average_gradients(self) -> None:
        """Call after the last backward pass and any unscaling, and before clipping.

        Where the run exchanges gradients, it replaces them with the islands' mean. Otherwise it does nothing.
        """
        self._average_scaled(None)

    def _average_scaled(self, scaler: Any) -> None:
        """For frameworks, which unscale only as they clip: the gradients bear that GradScaler's scale."""
        if self._rounds and not self._finished:
            with self._closing_on_error():
                self._rounds.average_gradients(scaler.get_scale if scaler else lambda: 1.0)

    def step(self, tokens: int | None = None) -> None:
        """Call once after each optimizer step, skipped or not, and last in the step.

        Args:
            tokens: The work in this rank's step, for islands whose batches differ. It is summed over the
                ranks. Without it, a rank's step counts like the average one in the run.

        Raises:
            SystemExit: Once the island's work is handed in and saved: with status 143 after SIGTERM, and 0
                after `skerry stop` or `skerry evict`, so that no launcher starts it again.
        """
        tokens, before = None if tokens is None else _whole("tokens", tokens, least=0), self.steps
        self._pace.enter()
        with self._closing_on_error():
            if self._rounds:
                self._rounds.step(tokens)
            else:
                self._steps, self._own = self._steps + 1, self._own.after(1)
            if self._told_to_stop():
                self._leave()
            if self._save_every and self.steps // self._save_every > before // self._save_every:
                self._save()
        self._pace.leave()

    def finish(self) -> None:
        """Merges the remaining work, and waits for the other islands. All then hold the same weights."""
        if self._finished:
            return
        with self._closing_on_error():
            if self._rounds:
                self._rounds.finish()
                if not self._rounds.end or self._rounds.dismissal:
                    self._leave()
                milestones.reach(milestones.FINISHED)
            self._save()
        self._close(FAREWELL_SECONDS)

    def log(self, /, **metrics: Any) -> None:
        """Shows numbers or one-element tensors in every island's `status()`, with no wait for the device.

        The newest value of each name counts, and only rank 0's is sent. Other ranks need not make the call.
        """
        self._pace.logged.add(metrics)

    def status(self) -> Status:
        """What this island knows of the run. Only rank 0 knows of the other islands."""
        pace, known = self._pace, self._link.status if self._link else None
        me = known.me if known else IslandStatus("island-0", 0, self._shape)
        me = replace(me, steps=self.steps, step_seconds=pace.step_seconds, busy=pace.busy)
        me = replace(me, metrics=pace.logged.newest())
        if known is None:
            return Status(me, steps=self.steps, islands=(me,))
        return replace(
            known, me=me, islands=tuple(me if one.name == me.name else one for one in known.islands)
        )

    def state_dict(self, folder: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The clock and, on rank 0 of a running job, the whole of the shared weights and momentum.

        They belong to the model as it is at this moment. The other ranks need not make the call.

        Args:
            folder: Spares rank 0 the gathering. Every rank must then make the call, and writes its own share
                there. It is used only if it exists on every host.
        """
        from skerry.checkpoint import snapshots

        state = {"format": STATE_FORMAT, "steps": self.steps, "run": "", "model": "", "outer": {}}
        state["position"] = msgspec.to_builtins(self._position)
        if self._rounds and (island := self._island) and island.replica.whole and not self._finished:
            state["run"] = self._rounds.joining.run
            if folder and (files := snapshots.write_shares(Path(folder), island.replica, island.ranks)):
                state["files"] = files
            if island.ranks.rank == 0:
                state["model"] = snapshots.fingerprint(self._model)
                state["outer"] = {} if "files" in state else snapshots.collect(island)
        return state

    def load_state_dict(self, state: Mapping[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
        """Goes on from rank 0's `state`. In a run, all islands move there.

        An island that has yet to take a step is only resuming. The run then keeps the longest history.

        Args:
            folder: The one that `state_dict` was given, or a copy of it.
        """
        from skerry.checkpoint import snapshots

        if not isinstance(state, Mapping) or "steps" not in state:
            raise SetupError(
                "load_state_dict() needs what DiLoCo.state_dict() returned: it holds no 'steps'."
            )
        if state.get("format", STATE_FORMAT) != STATE_FORMAT:
            raise SetupError(
                f"This state is of format {state['format']}, not {STATE_FORMAT}. Upgrade Skerry."
            )
        steps = _whole("steps", state["steps"], least=0)
        try:
            position = msgspec.convert(state.get("position", {"length": steps}), Position)
        except msgspec.ValidationError as error:
            raise SetupError(f"This state's 'position' is not as state_dict() gave it: {error}.") from None
        if not (self._rounds and self._island) or self._rounds.end:
            self._own = position.continued(self._own.run, self._position.length)
            self._steps, self._rounds = steps, None
            return
        ranks, server = self._island.ranks, self._island.replica.server
        with self._closing_on_error():
            own = snapshots.fingerprint(self._model)
            steps, position, with_model, files = ranks.agree(
                (steps, position, state.get("model") == own, state.get("files")),
                tuple[int, Position, bool, Any],
            )
            if files and not folder:
                raise SetupError("This state was saved with a folder. Pass that to load_state_dict() too.")
            source = snapshots.read_shares(Path(folder), files, ranks) if files and folder else None
            outer = state.get("outer", {}) if ranks.rank == 0 else {}
            plan = self._island.replica.plan
            ranks.together(lambda: server.serve("saved", snapshots.to_part(outer, plan.run_spec)))
            loaded, begun = Loaded(steps, position, with_model, source), self._rounds.joining.begun
            if not self._rounds.restore(loaded):
                self._say_passed_over("state", steps, position)
            elif ranks.rank == 0 and begun and begun.late and position.closed and not (outer or source):
                log.warning(_NO_WEIGHTS)
            ranks.highest(0)  # Until here, another rank may be reading rank 0's.
            server.withdraw("saved")

    @property
    def _position(self) -> Position:
        return self._rounds.joining.position if self._rounds else self._own

    def _say_passed_over(self, what: str, steps: int, position: Position) -> None:
        if self._ranks and self._ranks.rank == 0:
            foreign = position.foreign(self._position)
            why = "the run is another experiment" if foreign else "the run has a longer history"
            log.warning(_PASSED_OVER, what, steps, why, self.steps)

    def _resume(
        self, settings: "Checkpoints", state: dict[str, Any], run: Run | None, every: int, ranks: Ranks
    ) -> "Restored | None":
        from skerry.checkpoint import Checkpointer, Checkpoints

        self._save_every = _expect("checkpoints", settings, Checkpoints).every
        self._checkpointer = Checkpointer(settings, self._model, state, run.index if run else None, ranks)
        if restored := self._checkpointer.restore(lag=2 * every if run else 0):
            self._steps = self._resumed_from = restored.steps
        return restored

    def _join(self, island: IslandParts, start: local.Start, saved: Source | None) -> None:
        link, replica = island.link, island.replica
        if saved:
            try:
                replica.load(saved)
            except SetupError as error:
                raise SetupError(f"The checkpoint does not fit this run. {error} {saved.advice}") from error
            # Another island's checkpoint also holds its unmerged progress, which it will hand in itself.
            if self._checkpointer and self._checkpointer.of_another_island:
                replica.shared.rebase(0.0)
        link.attach(replica)
        if island.ranks.rank == 0:
            link.send(start)
        link.send(replica.report())
        rounds = self._rounds = Rounds(island, self._steps)
        rounds.joining.position = start.position
        rounds.begin()
        begun = rounds.joining.begun
        assert begun is not None
        self._resumed_from = begun.resumed or (None if begun.overruled else self._resumed_from)
        if begun.overruled or (begun.late and start.deleted.run):
            self._say_passed_over("checkpoint", start.resumed, start.position)
        if begun.overruled and not rounds.end:
            self._save()  # Until then, a restart of all islands would find the other history the longest.
        if island.ranks.rank == 0 and begun.late:
            own = f", which is further on than this island's checkpoint of step {start.resumed}"
            log.info(
                "Joined the run at step %d%s.", rounds.work.steps, own * (0 < start.resumed < self.steps)
            )
            if (
                not (start.resumed or os.environ.get(milestones.RESTARTED))
                and start.run.index is not None
                and rounds.work.steps > replica.plan.run_spec.every
            ):
                log.warning(_FAR_ALONG, rounds.work.steps)

    def _told_to_stop(self) -> bool:
        if self._rounds:
            return self._rounds.stopping
        return bool(self._ranks and not self._finished and self._ranks.highest(self._stop.received)[0])

    def _leave(self) -> NoReturn:
        rounds, first = self._rounds, bool(self._ranks and self._ranks.rank == 0)
        if rounds and rounds.halted:
            rounds.finish()
        if rounds and rounds.end and rounds.dismissal and rounds.dismissal.kind == "stop":
            self._save(rounds.dismissal.index)
            saved = self._checkpointer and self._checkpointer.succeeded()
            if first:
                outcome = "The same command resumes." if saved else "This island has not saved that step."
                log.info("Stopped by `skerry stop` at step %d. %s", self.steps, outcome)
            self._close(self._timeouts.idle)  # The command may be waiting here for slower islands' saves.
            raise SystemExit(0)
        evicted = rounds and rounds.dismissal and rounds.dismissal.kind == "evict"
        if first:
            log.warning(_EVICTED, self.steps) if evicted else log.info("Told to stop at step %d.", self.steps)
        self._save()  # It goes first, and on in the background: the time that is left may be short.
        if rounds:
            rounds.leave(self._timeouts.stop)
        self._close(5.0, "it was evicted, and handed in its work" if evicted else "")
        raise SystemExit(0 if evicted else EXIT_STATUS)

    def _rescue(self) -> None:
        if self._ranks and not self._finished and len(set(self._ranks.gather(self.steps, int))) == 1:
            self._leave()

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value") and self._island and self._rounds:  # No exception ended it.
            if self._island.ranks.rank == 0:
                log.warning(_UNFINISHED)
            self._close(5.0, "its program ended without calling finish()")

    def _save(self, command: int = 0) -> None:
        """`command` is the entry that asks for it."""
        island, rounds, steps = self._island, self._rounds, self.steps
        replica = island.replica if island and rounds and (rounds.dismissal or not rounds.end) else None
        round = replica.round if replica else 0

        def done(written: bool) -> None:
            if command and island:
                island.link.send(local.Written(Saved(command, steps, round, written)))

        # Halfway through a fetch, the model is a mixture that the last checkpoint is better than.
        if self._checkpointer and (replica is None or replica.whole):
            self._checkpointer.save(steps, replica, done, self._position, in_run=bool(rounds))

    def _close(self, grace: float, farewell: str = "") -> None:
        self._finished, self._save_every = True, 0
        if self._rounds:
            self._rounds.close(farewell)
        self._release(grace)

    def _release(self, grace: float) -> None:
        if self._link:
            self._link.close(grace)
        if self._checkpointer:
            self._checkpointer.close()
            self._checkpointer = None
        self._stop.disarm()
        atexit.unregister(self._at_exit)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """A failed island leaves the run at once, even if its program lives on."""
        try:
            yield
        except BaseException:
            try:
                if self._rounds and self._rounds.joining.begun and self._rounds.failed:
                    self._save()
            finally:
                self._release(0.0)
            raise


def _whole(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= operator.index(value) < 2**48:
            return operator.index(value)
    raise SetupError(f"`{name}` is {value!r}. It must be a whole number, {least} or more.")


def _expect(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise SetupError(f"`{name}` is a {type(value).__name__}. It must be a {kind.__name__}.")
    return value
