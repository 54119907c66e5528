"""Everything that can be checked and prepared before any training process starts."""

import importlib.util

import psutil
from msgspec import Struct
from msgspec.structs import asdict, replace

import skerry
from skerry.trainer import hugging_face
from skerry.trainer.config import Config, Model
from skerry.trainer.corpus import Corpus, prepare


class Job(Struct, frozen=True):
    config: Config
    """With the model's sizes filled in."""
    corpus: Corpus

    @property
    def context(self) -> int:
        assert self.config.model.context is not None
        return self.config.model.context


def plan(config: Config) -> Job:
    _check_sinks(config)
    model = config.model
    if model.built_in:
        shape = model.shape()
        corpus = prepare(config, shape.context)
        _check_memory(shape.parameters(corpus.vocabulary.size))
        sizes = {key: value for key, value in asdict(shape).items() if key != "style"}
        return Job(replace(config, model=Model(model.name, **sizes)), corpus)
    context, known = hugging_face.limits(model)
    corpus = prepare(config, context)
    if corpus.vocabulary.size > known:
        raise skerry.SetupError(
            f"The tokenizer has {corpus.vocabulary.size} tokens, but {model.name} knows only {known}. "
            "Leave --tokenizer out, to use the model's own."
        )
    return Job(replace(config, model=replace(model, context=context)), corpus)


def _check_sinks(config: Config) -> None:
    for name, wanted in (("tensorboard", config.tensorboard), ("wandb", config.wandb)):
        if wanted and not importlib.util.find_spec(name):
            raise skerry.SetupError(f"--{name} needs the package {name}. Run: pip install {name}")


def _check_memory(parameters: int) -> None:
    """Each rank builds the whole model in main memory before it keeps its shard."""
    needed, present = 4 * parameters / 2**30, psutil.virtual_memory().total / 2**30
    if needed > present:
        raise skerry.SetupError(
            f"A model of {parameters:,} parameters needs {needed:,.1f} GiB just to be built, and this host "
            f"has {present:,.1f} GiB. Choose a smaller model."
        )
