"""DiLoCo for Hugging Face's Trainer."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError('skerry.hf needs transformers: pip install ".[hf]"', name="transformers")

from skerry.hf.callback import DiLoCoCallback

__all__ = ["DiLoCoCallback"]
