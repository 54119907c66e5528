"""Serves `skerry save`, `stop` and `evict`: gives the command to the core, and reports until it is done."""

import asyncio
from collections.abc import Callable

from skerry.link import wire
from skerry.link.wire import Fate, Outcome, Stream
from skerry.protocol.node import Node
from skerry.protocol.state import Command, Id, Island, State

POLL_SECONDS = 0.05


async def serve(node: Node, wake: Callable[[], None], stream: Stream, command: Command) -> None:
    if refusal := _refusal(node, command):
        return await _tell(stream, Outcome(True, refusal=refusal))
    stops = command.kind == "stop" and node.state and not node.state.stop_at
    if not command.force and (stops or (command.kind == "evict" and _last_holder(node, command.name))):
        # Once the run has stopped, it is too late to find that a disk is full.
        trial = await _carry_out(node, wake, stream, Command(command.ticket ^ 1, "save"))
        if failed := ", ".join(fate.name for fate in trial.islands if fate.state == "failed"):
            refusal = (
                f"The run goes on, since {failed} could not save: see its log. Mend that, or use "
                "`skerry stop --force`."
            )
        if refusal := refusal or trial.refusal:
            return await _tell(stream, Outcome(True, refusal=refusal))
    await _tell(stream, await _carry_out(node, wake, stream, command))


async def _carry_out(node: Node, wake: Callable[[], None], stream: Stream, command: Command) -> Outcome:
    """Reports all but the final outcome."""
    node.command(command)
    wake()
    try:
        progress, told = _Progress(node, command), None
        while not (outcome := progress.look()).done:
            if outcome != told:
                await _tell(stream, told := outcome)
            await asyncio.sleep(POLL_SECONDS)
        return outcome
    finally:
        node.withdraw(command)
        wake()


async def _tell(stream: Stream, outcome: Outcome) -> None:
    await stream.write(wire.greeting(wire.Hello("command", outcome=outcome)))


def _last_holder(node: Node, name: str) -> Island | None:
    """The island of that name, if the run's weights would leave with it."""
    members = node.state.members.values() if node.state and not node.absent() else ()
    holders = [member.island for member in members if not member.island.relays]
    return holders[0] if [(one.name, one.trains) for one in holders] == [(name, True)] else None


def _refusal(node: Node, command: Command) -> str:
    state = node.state
    if state is None or not state.started:
        return f"The run has not started. It waits for {node.waiting()}."
    if state.closed:
        return "The run is over."
    islands = [state.members[id].island for id in state.trainers]
    if command.kind in ("save", "stop") and not command.force and not any(one.saves for one in islands):
        advice = " To stop all the same, add --force." * (command.kind == "stop")
        return f"No island can save: none has given DiLoCo `checkpoints`.{advice}"
    if command.kind == "evict":
        if (last := _last_holder(node, command.name)) and not last.saves:
            return (
                f"Only {command.name} has the weights, and it has no checkpoints. Use `skerry stop --force`."
            )
        known = {*(one.name for one in islands), *node.absent(), *state.evicted}
        known |= {event.island for event in state.events if event.kind == "left"}
        if any(m.island.name == command.name and not m.island.trains for m in state.members.values()):
            if command.name not in node.absent() or state.relayed:
                return f"{command.name} does not train, and ends with the run. Use `skerry stop`."
        elif command.name not in known:
            return f"No island is called {command.name}. There are: {', '.join(sorted(known))}."
    return ""


class _Progress:
    def __init__(self, node: Node, command: Command) -> None:
        self._node, self._command = node, command
        self._islands: dict[Id, Island] | None = None
        self._fates: dict[Id, Fate] = {}
        self._round = 0

    def look(self) -> Outcome:
        node, command, state = self._node, self._command, self._node.state
        assert state is not None
        if (index := dict(state.commands).get(command.ticket)) is None:
            if state.closed:
                return Outcome(True, refusal="The run ended first.")
            return Outcome(False, waiting=node.waiting() or "the coordinator")
        if command.kind == "pull":
            return Outcome(True, state.round)
        if command.kind == "evict":
            return self._evicting(state)
        if self._islands is None:
            self._islands = {id: state.members[id].island for id in state.trainers}
            self._round = state.round
        for id, island in self._islands.items():
            if id not in self._fates or self._fates[id].state in ("waiting", "gone"):
                self._fates[id] = self._fate(
                    state, island, state.stop_at if command.kind == "stop" else index
                )
        late = [fate.name for fate in self._fates.values() if fate.state == "waiting"]
        waiting = f"{', '.join(late)} to save" if late else ""
        if command.kind == "stop" and not state.closed:
            waiting = "the islands to merge their work"
        return Outcome(not waiting, self._round, tuple(self._fates.values()), waiting)

    def _fate(self, state: State, island: Island, index: int) -> Fate:
        peer = self._node.peers.get(island.id)
        if not island.saves:
            return Fate(island.name, "no-checkpoints")
        if peer and peer.saved and peer.saved.index >= index:
            self._round = peer.saved.round
            return Fate(island.name, "saved" if peer.saved.written else "failed", peer.saved.steps)
        return Fate(island.name, "waiting" if peer and island.id in state.members else "gone")

    def _evicting(self, state: State) -> Outcome:
        name, node = self._command.name, self._node
        present = any(member.island.name == name for member in state.members.values())
        if present and not (name == node.me.name and node.condition.stage == "left"):
            return Outcome(False, waiting=f"{name} to hand in its work")
        return Outcome(True, state.round, (Fate(name, "evicted"),))
