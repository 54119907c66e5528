"""Data as files of token numbers: made once, kept in a cache, and memory-mapped from then on. No torch."""

import contextlib
import fcntl
import itertools
import json
import os
import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace

import skerry
from skerry.log import log
from skerry.trainer.config import Config, Data
from skerry.trainer.presets import GPT2_TOKENIZER
from skerry.trainer.progress import progress
from skerry.trainer.sources import ASCII, Source, file_states, list_files
from skerry.trainer.tokenizers import Bytes, Characters, Pretrained, Tokenizer, Vocabulary, joined

VERSION = 1
"""Part of each cache entry's name, so no Skerry ever reads an entry of another version."""
LONGEST_WAIT = 24 * 3600
MAX_HELD_OUT = 2_000_000
"""The most tokens that `data.val_share` takes from the training data."""


class Span(Struct, frozen=True):
    """Tokens `start` to `stop` of a file that holds nothing but numbers of type `dtype`."""

    file: str
    dtype: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class Corpus(Struct, frozen=True):
    train: Span
    val: Span
    vocabulary: Vocabulary
    digest: str
    """Of the training file's tokens."""
    tokenizer_folder: str | None = None


def prepare(config: Config, context: int) -> Corpus:
    data, out = config.data, Path(config.out)
    tokenizer = data.tokenizer or (None if config.model.built_in else config.model.name)
    build: Callable[[Path], Corpus]
    if files := _token_files(data):
        state = file_states([file for file in (*files, files[0].with_name("meta.pkl")) if file.is_file()])
        build = partial(_from_token_files, files, tokenizer)
    else:
        paths = [data.path, data.val_path] if data.val_path else [data.path]
        sources = [Source(path, data, out) for path in paths]
        state = [source.state() for source in sources]
        build = partial(_from_text, sources, tokenizer or "chars")
    if tokenizer and os.path.isabs(tokenizer):
        state += file_states(list_files(tokenizer, out, as_text=False))
    what = [VERSION, tokenizer, msgspec.to_builtins(replace(data, cache=None, val_share=0))]
    corpus = _cached(_cache_folder(data, out), _hash(what), _hash(state), build)
    if corpus.val == corpus.train:
        count = len(corpus.train)
        cut = max(int(count * (1 - data.val_share)), count - MAX_HELD_OUT)
        corpus = replace(corpus, train=replace(corpus.train, stop=cut), val=replace(corpus.val, start=cut))
    _check_length(corpus, data, context)
    return corpus


def _check_length(corpus: Corpus, data: Data, context: int) -> None:
    name = data.path or "Python's documentation"
    if not corpus.train and not corpus.val:
        raise skerry.SetupError(f"{name} is empty: it holds no text to train on.")
    for purpose, span, place in (("training", corpus.train, name), ("validation", corpus.val, data.val_path)):
        if len(span) <= context:
            raise skerry.SetupError(
                f"{place or name} is too short: it gives {len(span)} tokens for {purpose}, and a context of "
                f"{context} needs at least {context + 1}. Give more text, or a smaller --context."
            )


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def _cache_folder(data: Data, out: Path) -> Path:
    if data.cache:
        return Path(data.cache)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "skerry", "data")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # Containers often have no home to write to.
    return folder.absolute() if os.access(folder, os.W_OK) else out / "data"


def _cached(cache: Path, what: str, state: str, build: Callable[[Path], Corpus]) -> Corpus:
    """An entry counts only once its corpus.json exists, which is written last."""
    entry = cache / f"{what}-{state}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _turn(cache / f"{what}.lock"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                corpus = msgspec.json.decode((entry / "corpus.json").read_bytes(), type=Corpus)
                if all(_whole(span.file, span.dtype) == span for span in (corpus.train, corpus.val)):
                    return corpus
            for stale in cache.glob(f"{what}-*"):
                shutil.rmtree(stale, ignore_errors=True)
            entry.mkdir()
            try:
                corpus = build(entry)
                (entry / "corpus.json").write_bytes(msgspec.json.encode(corpus))
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            return corpus
    except OSError as error:
        raise skerry.SetupError(
            f"Cannot prepare the data in {cache}: {error}. Choose another place with --set data.cache=FOLDER."
        ) from None


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Ranks under a launcher all arrive here at once. One tokenises, and the rest find its result."""
    with path.open("a") as lock:
        for tenths in itertools.count():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if tenths > 10 * LONGEST_WAIT:
                raise TimeoutError(f"another process has been preparing it for {LONGEST_WAIT // 3600} hours")
            if tenths % 600 == 50:
                log.info("Waiting for another process, which is preparing the same data.")
            time.sleep(0.1)
        yield


def _whole(file: str | Path, dtype: str) -> Span:
    return Span(str(file), dtype, 0, os.path.getsize(file) // np.dtype(dtype).itemsize)


def _named(name: str, entry: Path) -> tuple[Tokenizer, str | None]:
    if name == "bytes":
        return Bytes(), None
    tokenizer = Pretrained(name)
    tokenizer.save(entry / "tokenizer")
    return tokenizer, str(entry / "tokenizer")


def _from_text(sources: list[Source], name: str, entry: Path) -> Corpus:
    tokenizer, folder = (Characters(_alphabet(sources)), None) if name == "chars" else _named(name, entry)
    size = tokenizer.vocabulary.size
    dtype = "u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<u4"
    spans, digests = [], []
    for source, file in zip(sources, (entry / "train.bin", entry / "val.bin"), strict=False):
        digest = xxhash.xxh3_64()
        with file.open("wb") as stream, progress(f"Tokenising {source.name}") as report:
            for tokens in tokenizer.encode_all(source.read(report)):
                stream.write(content := tokens.astype(dtype).tobytes())
                digest.update(content)
            stream.flush()
            os.fsync(stream.fileno())
        spans.append(_whole(file, dtype))
        digests.append(digest.hexdigest())
    return Corpus(spans[0], spans[-1], tokenizer.vocabulary, digests[0], folder)


def _alphabet(sources: list[Source]) -> str:
    found: set[str] = set()
    for source in sources:
        if source.path is None:
            # Fixed, so that islands with different versions of Python agree.
            found.update(ASCII)
            continue
        with progress(f"Listing the characters of {source.name}") as report:
            for text in joined(source.read(report)):
                found.update(text)
    return "".join(sorted(found))


def _token_files(data: Data) -> list[Path]:
    """nanoGPT's train.bin and val.bin, if the data is their folder or the first of them."""
    if data.path is None:
        return []
    train = Path(data.path, "train.bin") if os.path.isdir(data.path) else Path(data.path)
    if not (train.name.endswith(".bin") and "train" in train.name and train.is_file()):
        return []
    val = Path(data.val_path) if data.val_path else train.with_name(train.name.replace("train", "val"))
    if data.val_path and not (val.suffix == ".bin" and val.is_file()):
        raise skerry.SetupError(f"{train} holds tokens, so data.val_path must be a .bin file. {val} is not.")
    return [train, val] if val.is_file() else [train]


def _from_token_files(files: list[Path], name: str | None, entry: Path) -> Corpus:
    """The files are used where they are. As in nanoGPT, with no meta.pkl the tokens are GPT-2's."""
    meta, folder = files[0].with_name("meta.pkl"), None
    if name not in (None, "chars"):
        tokenizer, folder = _named(str(name), entry)
        vocabulary = tokenizer.vocabulary
    elif meta.is_file() or name == "chars":
        vocabulary = Characters(_characters_in(meta)).vocabulary
    else:
        vocabulary = Vocabulary("hf", 50257, name=GPT2_TOKENIZER)
    digests = [_scan(file, vocabulary) for file in files]
    return Corpus(_whole(files[0], "<u2"), _whole(files[-1], "<u2"), vocabulary, digests[0], folder)


def _scan(file: Path, vocabulary: Vocabulary) -> str:
    digest, size = xxhash.xxh3_64(), file.stat().st_size
    if size % 2:
        raise skerry.SetupError(f"{file} has {size} bytes, an odd number, so it is not whole 16-bit tokens.")
    with file.open("rb") as stream, progress(f"Checking {file}") as report:
        while content := stream.read(2**22):
            if (highest := np.frombuffer(content, "<u2").max()) >= vocabulary.size:
                raise skerry.SetupError(
                    f"{file} holds token {highest}, but the vocabulary has only {vocabulary.size}. If it is "
                    "a file of 16-bit tokens, name the tokenizer that made it with --tokenizer."
                )
            digest.update(content)
            report(stream.tell() / size)
    return digest.hexdigest()


class _PlainData(pickle.Unpickler):
    """Without classes and functions, a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to the code {module}.{name}")


def _characters_in(meta: Path) -> str:
    try:
        with meta.open("rb") as stream:
            table: Any = _PlainData(stream).load()["itos"]
        characters = "".join(table[token] for token in range(len(table)))
        if len(characters) != len(table):
            raise ValueError("some of its tokens are not single characters")
    except (OSError, pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise skerry.SetupError(
            f"{meta} is not nanoGPT's table of characters ({error}). Name the tokenizer with --tokenizer."
        ) from None
    return characters
