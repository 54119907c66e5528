"""Brings the island's ranks along with the run: round by round, or in one jump after they fell behind."""

from collections import deque
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

from skerry.compress.layout import Pieces, Recipe
from skerry.link import local
from skerry.link.worker import Worker
from skerry.protocol.actions import Apply
from skerry.protocol.state import Id, State

if TYPE_CHECKING:
    from skerry.link.replica import Replica

KEPT_TURNS = 2
"""After missing n turns an island keeps 2/n of its unmerged progress: the others learnt most of it too."""

Tell = Callable[[local.Notice, IO[bytes] | None], None]


class Feed:
    def __init__(self, me: Id, start: local.Start, recipe: Recipe, worker: Worker, tell: Tell) -> None:
        self.on_first_rebase: Callable[[State], object] = lambda _: None
        self.from_the_start = False
        """This island was there when training began."""
        self._me, self._boxes, self._worker, self._tell = me, start.boxes, worker, tell
        self._fragments = [set(fragment) for fragment in recipe.fragments()]
        self._window = (4 << 20) + recipe.numel
        self._state: State | None = None
        self._first_hashes: list[bytes] = []
        self._round: int | None = None
        """The last round that the ranks were told of."""
        self._stale, self._jumping, self._discard, self._reset, self._ended = True, False, False, False, False
        self._untaken: deque[int] = deque()
        self._taken = 0

    def load(self, weights: IO[bytes]) -> None:
        """Starts the replica from the ranks' own weights."""

        def load(replica: "Replica") -> None:
            replica.load(weights)
            self._first_hashes = list(replica.hashes)

        self._worker.run(load)

    def order(self, order: local.Order, file: IO[bytes] | None = None, size: int = 0) -> None:
        self._untaken.append(size)
        self._tell(order, file)

    def taken(self, count: int) -> None:
        while self._taken < count and self._untaken:
            self._taken += 1
            self._untaken.popleft()
        self._catch_up()

    def hashes(self, replica: "Replica", job: Apply) -> dict[int, bytes]:
        """Runs on the worker, right after the entry was applied."""
        fragment = self._fragments[job.before.next_fragment] if job.entry.round else set()
        places = [place for place, box in enumerate(self._boxes) if box.tensor in fragment]
        return dict(zip(places, replica.box_hashes([self._boxes[place] for place in places]), strict=True))

    def applied(self, job: Apply, steps: Pieces, hashes: dict[int, bytes]) -> None:
        self._state = job.after
        self.from_the_start |= bool(job.entry.change and job.entry.change.start)
        if round := job.entry.round:
            reset = any(id == self._me for id, _ in round.resets)
            away = self._me not in job.before.members
            self._stale |= away or round.restore or sum(self._untaken) > self._window
            if self._stale:
                self._reset |= reset
            else:
                self._round = job.after.round
                included = any(work.island == self._me for work in round.work)
                alone = job.before.trainers == [self._me]
                islands = len(job.after.trainers)
                step = local.Step(self._round, round.clock, steps, hashes, included, alone, reset, islands)
                self.order(step, size=sum(len(data) + 100 for _, data in steps))
        self._catch_up()

    def replaced(self, state: State) -> None:
        """The replica has been replaced as a whole."""
        self._state, self._stale = state, True
        self._catch_up()

    def distrust(self) -> None:
        self._stale = self._discard = True
        self._catch_up()

    def export(self, aside: bool) -> None:
        self._worker.run(
            lambda replica: replica.export(("shared", "momentum", "residual")),
            lambda file: self._tell(local.Copy(), file) if aside else self._exported(file),
        )

    def _exported(self, file: IO[bytes]) -> None:
        # A checkpoint's own weights and its shared ones must be of the same round.
        if self._stale and self._state and self._round is not None:
            self._rebase(self._state, file)
        self.order(local.Exported(), file)

    def _catch_up(self) -> None:
        state = self._state
        if state is None or not state.started or self._jumping or self._ended:
            return
        if not self._stale:
            if state.closed:
                self._ended = True
                self.order(local.End(closed=True, alone=state.trainers == [self._me]))
        elif (self._me in state.members or state.closed) and not any(self._untaken):
            self._jumping = True
            first = self._round is None

            def weights(replica: "Replica") -> IO[bytes] | None:
                if first and replica.hashes == self._first_hashes:
                    return None
                return replica.export(("shared",), [] if first else None)

            self._worker.run(weights, self._jump)

    def _jump(self, file: IO[bytes] | None) -> None:
        assert self._state is not None
        self._jumping, first = False, self._round is None
        self._rebase(self._state, file)
        if first:
            self.on_first_rebase(self._state)
        self._catch_up()

    def _rebase(self, state: State, file: IO[bytes] | None) -> None:
        keep = 0.0 if file else 1.0
        if (
            self._round is not None
            and state.restored_at <= self._round
            and not (self._discard or self._reset)
        ):
            keep = min(1.0, KEPT_TURNS * len(self._fragments) / max(1, state.round - self._round))
        last, islands = state.last_round(self._me), len(state.trainers)
        rebase = local.Rebase(
            state.run, state.round, state.clock, keep, last, bool(file), self._reset, islands
        )
        self.order(rebase, file, 1)
        self._round, self._stale, self._discard, self._reset = state.round, False, False, False
