"""Plants a fault in an island's link process, at an exact point of the protocol. TRAP says which."""

import os
import signal
import sys


def _plant(kind, argument):
    from msgspec.structs import replace

    from skerry.link import driver, payloads, wire
    from skerry.protocol import actions

    perform, sprung, kept = driver.Driver._perform, [], []

    def die():
        os.write(2, f"trap sprung at {kind}\n".encode())
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def trapped(self, action):
        import asyncio

        message = action.message if isinstance(action, actions.Send) else action
        state, name = self.node.state, type(message).__name__
        # Every member must have trained: a death in the middle of an admission can leave no majority.
        armed = not sprung and state and len(state.owners) >= argument
        armed = armed and self.node.me.id in state.members and all(map(state.last_round, state.members))
        armed = armed and len(self.node.peers) >= argument
        in_round = armed and self.node._transfers.offer is not None
        if armed and name == "Apply" and kind == "garble":
            # A change of owners makes shares void, so it goes on until one has been opened.
            sprung.extend(event for event in action.events if "malformed" in event.reason)
        elif armed and name == "Share" and kind == "garble" and message.data.size:
            share, spool = message.data, self._endpoint.spool
            *pieces, last = share.pieces(share.places)
            pieces.append(replace(last, data=last.data[:-9]))
            garbled = payloads.Tiles.of(spool.keep(payloads.record(piece)) for piece in pieces)
            kept.append(garbled)
            action = actions.Send(action.to, replace(message, data=garbled))
        elif armed and name == kind and (in_round or name in ("Commit", "Apply")):
            # Long enough for part of the message to leave on a shaped link, but not all of a large one.
            sprung.append(asyncio.get_running_loop().call_later(0.01, die))
            perform(self, action)
        if not (sprung and kind[0].isupper()):
            perform(self, action)

    if kind == "version":
        wire.VERSION += 1
    else:
        driver.Driver._perform = trapped


if "skerry.link" in sys.orig_argv and "TRAP" in os.environ:
    _kind, _owners = os.environ["TRAP"].split()
    _plant(_kind, int(_owners))
