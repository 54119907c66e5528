"""A real link with a model too large for this machine: PARAMETERS ROUNDS. Its rank only passes noise on.

The tiles have their real number and size. All that the link does with them is real.
"""

import json
import random
import socket
import sys
import threading
import time
from os import environ

import msgspec

from skerry.link import local, process
from skerry.link.payloads import TileData
from skerry.link.run import read_run
from skerry.link.specs import RunSpec, Spec
from skerry.protocol.messages import Digest, Offer
from skerry.protocol.rules import Timeouts
from skerry.protocol.schedule import BITS

TILE, FRAGMENTS = 2**22, 4

tiles, rounds = round(float(sys.argv[1]) / TILE), int(sys.argv[2])
noise, sending = memoryview(random.randbytes(int(TILE * BITS / 8))), threading.Lock()
own, theirs = socket.socketpair()
print("built", json.dumps({}), flush=True)
link = process.start([theirs])


def send(request):
    with sending:
        own.sendall(local.encode(request))


def offer(round):
    for tile in range((round - 1) % FRAGMENTS, tiles, FRAGMENTS):
        send(local.Encoded(round, TileData(tile, noise)))
    send(local.Offered(Offer(round, round, 1, 1, 1.0)))


spec = RunSpec((Spec("w", (tiles, TILE), "trainable", "float32"),), 4, {"overlap": False}, FRAGMENTS)
send(local.Start(read_run(environ), Timeouts(), spec))
send(local.Routes([TILE] * tiles, [0] * tiles, [(0,)] * tiles))
send(local.Taken(taken := 0, Digest(reached := 0, 0)))
began = time.monotonic()
while reached < rounds:
    size = int.from_bytes(local.read(own, local.HEADER))
    notice = msgspec.msgpack.decode(local.read(own, size), type=local.Notice)
    match notice:
        case local.Merge(more=False):
            send(local.Merged(notice.facts.key, TileData(notice.tile, noise)))
        case local.Fetch():
            send(local.Fetched(notice.serial, True))
        case local.Step():
            reached = notice.round
        case local.Failure():
            sys.exit(notice.message)
    if isinstance(notice, local.Order):
        send(local.Taken(taken := taken + 1, Digest(reached, 0)))
    if isinstance(notice, local.Begin | local.Step) and reached < rounds:
        threading.Thread(target=offer, args=[reached + 1]).start()
print("measured", json.dumps({"seconds": (time.monotonic() - began) / rounds}), flush=True)
link.wait()
