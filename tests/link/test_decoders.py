"""Whatever arrives from the network is understood exactly, or refused with ValueError."""

import contextlib
import tempfile

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.compress import codec
from skerry.compress.layout import Box, Recipe, Spec
from skerry.compress.method import Method
from skerry.link import bundle, wire
from skerry.link.replica import Replica
from skerry.protocol.messages import Part, Propose
from skerry.protocol.state import Entry, Island, Round, Work

RECIPE = Recipe((Spec("w", (30, 20), "trainable", "float32"), Spec("n", (), "buffer", "int64")), 10, Method())
often = settings(max_examples=300, deadline=None)


@st.composite
def damaged(draw, good):
    data = bytearray(good)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([0, 1, 1, 4, len(data)]))] = draw(st.binary(max_size=4))
    return bytes(data)


def _bundle_bytes():
    writer = bundle.Writer()
    writer.add("a", torch.arange(6.0).view(2, 3))
    writer.add("b", torch.tensor(True))
    with writer.finish(b"note") as file:
        file.seek(0)
        return file.read()


UPDATE = [
    (Box(0, (10, 0), (20, 20)), codec.encode(torch.linspace(-1, 1, 400), None, 3)),
    (Box(1), bytes(8)),
]
[SHARE] = Replica(RECIPE).split(UPDATE, 1)
PROPOSAL = wire.encode(Propose(2, (0, 7, 3), Entry(2, (7, 3), (7, 2), Round(10, (Work(7, 10),), 0.5))))


@given(st.integers(0, 200_000), st.integers(1, 8), st.randoms(use_true_random=True))
@settings(deadline=None)
def test_chunks_reassemble_in_any_order(size, lanes, chance):
    messages = [Part(serial, (1, 2), chance.randbytes(size)) for serial in range(2)]
    frames = [frame for m in messages for frame in wire.chunks(wire.encode(m), m.serial, lanes)]
    chance.shuffle(frames)
    assembler = wire.Assembler(1 << 20)
    assert sorted(filter(None, map(assembler.add, frames)), key=lambda m: m.serial) == messages


def test_unfinished_messages_are_bounded():
    assembler = wire.Assembler(100_000)
    with pytest.raises(ValueError, match="past the limit"):
        for frame in wire.chunks(bytes(200_000), 1, 8):
            assembler.add(frame)


@often
@given(st.binary() | damaged(wire.whole(PROPOSAL)) | damaged(next(wire.chunks(PROPOSAL, 1, 1))))
def test_frames(frame):
    with contextlib.suppress(ValueError):
        assert isinstance(wire.Assembler(1000).add(frame), wire.Traffic | None)


@often
@given(damaged(wire.greeting(wire.Hello("session", Island(1, "a"), 5, "run", RECIPE, 80))))
def test_greetings(frame):
    with contextlib.suppress(ValueError):
        hello = wire.read_greeting(frame)
        assert wire.read_greeting(wire.greeting(hello)) == hello


@often
@given(damaged(SHARE))
def test_shares(share):
    with contextlib.suppress(ValueError):
        pieces = Replica(RECIPE).unpack(share, [0, 1])
        with _must_not_raise():
            for box, data in pieces:
                if box.tensor == 0:
                    codec.add_into(torch.zeros(30, 20)[box.slices], data)


def test_shares_round_trip_and_stay_in_their_fragment():
    assert Replica(RECIPE).unpack(SHARE, [0, 1]) == UPDATE
    with pytest.raises(ValueError, match="no part of this fragment"):
        Replica(RECIPE).unpack(SHARE, [1])
    twice = msgspec.msgpack.encode(msgspec.msgpack.decode(SHARE)[:1] * 2)
    with pytest.raises(ValueError, match="more values"):
        Replica(RECIPE).unpack(twice, [0])


@often
@given(damaged(_bundle_bytes()))
def test_bundles(data):
    with tempfile.TemporaryFile() as file, contextlib.suppress(ValueError):
        file.write(data)
        file.flush()
        reader = bundle.Reader(file)
        with _must_not_raise():
            assert all(reader.read(name).nbytes <= len(data) for name in reader.tensors)


@contextlib.contextmanager
def _must_not_raise():
    try:
        yield
    except ValueError as error:
        raise AssertionError("it was accepted, and then could not be used") from error
