"""Payloads between two real sessions on loopback: in memory or on disk, kept whole or read as a share."""

import asyncio
import contextlib
import gc
import random

import pytest

from skerry.link import payloads, streams, wire
from skerry.link.payloads import FRAME, Spool, TileData, Tiles, record
from skerry.link.reads import Reads
from skerry.link.session import UNASKED, Endpoint, Session
from skerry.protocol.messages import Part, Share
from skerry.protocol.node import Node
from skerry.protocol.rules import Rules
from skerry.protocol.state import Island

TOKEN = "a secret of the test"


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:  # gRPC stumbles over a second loop.
        yield lambda job: runner.run(asyncio.wait_for(job, 60))


@pytest.fixture(autouse=True)
def little_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(payloads, "IN_MEMORY", 2 * FRAME)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@contextlib.asynccontextmanager
async def pair():
    """The sender's session and endpoint, the receiver's endpoint, and what is delivered there."""
    inbox, jobs = asyncio.Queue(), []
    near, far = Endpoint(), Endpoint(lambda _, message: inbox.put_nowait(message), limit=1 << 30)
    sender, far.sessions[1] = Session(Island(2, "far"), 0, near), Session(Island(1, "near"), 0, far)

    async def accept(stream, hello):
        await stream.write(wire.greeting(hello))
        await far.sessions[1].carry(stream, bulk=bool(hello.session))

    listener = streams.Listener(TOKEN, accept)
    address = f"127.0.0.1:{listener.bind('127.0.0.1', 0)}"
    await listener.start()
    for lane in range(3):
        stream, _ = await streams.dial(address, TOKEN, wire.Hello("lane", session=lane))
        jobs.append(asyncio.create_task(sender.carry(stream, bulk=bool(lane))))
    yield sender, near, far, inbox
    assert not sender.closed.is_set(), sender.reason
    sender.close("done")
    await asyncio.gather(*jobs)
    await listener.stop()


def pieces_of(size):
    """Whose records come to that many bytes."""
    noise, pieces = random.Random(size), []
    while size:
        length = size if size < 1_000_000 else noise.randrange(8, 700_000)
        pieces.append(TileData(len(pieces), memoryview(noise.randbytes(length - payloads.HEADER.size))))
        size -= length
    return pieces


@pytest.mark.parametrize("size", [0, 100, FRAME, FRAME + 1, UNASKED * FRAME, 12 * FRAME + 5])
def test_an_outer_step_arrives_whole_while_it_is_still_being_made(run, size):
    async def main():
        async with pair() as (sender, near, far, inbox):
            part, pieces = Tiles(), pieces_of(size)
            sender.send(Part(1, (1, 1), part))
            arriving = (await inbox.get()).data
            for piece in pieces:
                part.append(near.spool.keep(record(piece)))
                await asyncio.sleep(0)
            part.end()
            while not arriving.complete:
                await arriving.changed.wait()
            assert list(arriving.pieces(arriving.places)) == pieces
            assert far.received < size + 5000, "some bytes crossed twice"
            assert max(near.spool.in_memory, far.spool.in_memory) <= 2 * FRAME + 5000

    run(main())


@pytest.mark.parametrize("size", [100, 3 * FRAME, UNASKED * FRAME, 30 * FRAME + 5])
def test_an_owner_keeps_only_the_start_of_a_share_and_can_read_it_again(run, size):
    async def main():
        async with pair() as (sender, near, far, inbox):
            records = [record(piece) for piece in pieces_of(size)]
            share = Tiles.of(map(near.spool.keep, records))
            sender.send(Share(1, 1, (1, 1), share))
            named, reads = (await inbox.get()).data, Reads(Node(Island(2, "far"), Rules(), 0), far, [], None)
            for _ in range(2):
                assert b"".join([frame async for frame in reads.share(1, named)]) == b"".join(records)
            assert named.size == min(size, UNASKED * FRAME)

    run(main())


def test_the_spool_frees_what_nothing_refers_to_and_leaves_a_full_disk_alone(caplog, tmp_path, monkeypatch):
    spool, data = Spool(), random.randbytes(FRAME)
    kept = [spool.keep(data) for _ in range(4)]
    assert spool.in_memory == 2 * FRAME and not list(tmp_path.iterdir())
    assert all(one.read(5, FRAME) == data[5:] for one in kept)
    kept.clear()
    gc.collect()
    assert spool.in_memory == 0

    monkeypatch.setattr(payloads, "_SMALLEST_FILE", 2**60)  # No disk has room to spare for that.
    spool = Spool()
    kept = [spool.keep(data) for _ in range(4)]
    assert spool.in_memory == 4 * FRAME and kept[-1].read(0, FRAME) == data
    assert caplog.text.count("Set TMPDIR") == 1


def test_a_payload_that_ends_within_a_tile_is_refused():
    with pytest.raises(ValueError, match="ends within a tile"):
        list(Tiles.of([Spool().keep(record(TileData(0, memoryview(b"values")))[:-1])]).pieces([0]))
