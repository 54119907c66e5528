"""Islands' connections in one process, with no ranks: COUNT TENSORS. Each sends every other a message."""

import asyncio
import os
import sys
import time

from skerry.link import wire
from skerry.link.mesh import Mesh
from skerry.link.run import read_run
from skerry.link.session import Endpoint
from skerry.link.specs import RunSpec, Spec
from skerry.protocol.messages import Refuse
from skerry.protocol.node import Node
from skerry.protocol.rules import Rules, Timeouts
from skerry.protocol.state import Island

NAMES = (f"layers.{n // 1000}.experts.{n % 1000}.projection.weight" for n in range(int(sys.argv[2])))
SPEC = RunSpec(tuple(Spec(name, (4096, 4096), "trainable", "float32") for name in NAMES), 10, {}, 1)


class Link:
    run_spec = SPEC

    def __init__(self, id):
        self.node = Node(Island(id, f"i{id}"), Rules(timeouts=Timeouts(silence=600)), time.monotonic())
        self.told, self.heard, self._tasks = set(), set(), []
        self.mesh = Mesh(self, Endpoint(self.deliver), read_run(os.environ), may_listen=False)

    def spawn(self, job):
        self._tasks.append(asyncio.create_task(job))

    def wake(self):
        pass

    def deliver(self, session, message):
        if isinstance(message, wire.Roster | wire.Forward):
            self.mesh.hear_relay(session, message)
        elif isinstance(message, Refuse) and message.reason == session.island.name:
            self.heard.add(session.island.id)

    def tend(self):
        self.mesh.tend()
        for session in self.mesh.sessions.values():
            if session.island.relays:
                session.send(wire.NOTHING)
            elif session not in self.told:
                self.told.add(session)
                session.send(Refuse(self.node.me.name))


async def main(count):
    links = [Link(id) for id in range(1, count + 1)]
    for link in links:
        await link.mesh.start()
    while True:
        for link in links:
            link.tend()
        print("heard", sum(len(link.heard) for link in links), flush=True)
        await asyncio.sleep(0.5)


asyncio.run(main(int(sys.argv[1])))
