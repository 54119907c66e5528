import math
import sys
from pathlib import Path

from skerry.errors import SetupError
from skerry.log import printable


def sample(
    folder: Path = Path("out"),
    *,
    prompt: str = "",
    tokens: int = 500,
    temperature: float = 0.8,
    top_k: int = 200,
    seed: int | None = None,
) -> None:
    """Generate text from a model that `skerry train` made.

    Parameters
    ----------
    folder
        The run's output folder. A run that has not finished gives its newest checkpoint.
    prompt
        Text to continue, or a question for a model that learned from conversations.
    tokens
        How many tokens to generate.
    temperature
        Higher is more varied. 0 always takes the likeliest token.
    top_k
        Choose among this many of the likeliest tokens.
    seed
        The same seed gives the same text.
    """
    from skerry.trainer.config import RECORD
    from skerry.trainer.folder import read_record

    for flag, value, low in (("tokens", tokens, 1), ("top-k", top_k, 1), ("temperature", temperature, 0)):
        if not low <= value < math.inf:
            raise SetupError(f"--{flag} is {value}, but it must be {low} or more.")
    if seed is not None and not 0 <= seed < 2**63:
        raise SetupError(f"--seed is {seed}, but it must be from 0 to 2**63 - 1.")
    folder = folder.parent if folder.is_file() else folder
    record = read_record(folder)
    if record is None:
        raise SetupError(f"{folder} holds no {RECORD}. Name the folder that `skerry train --out` wrote.")

    from skerry.trainer.generate import Writer

    for text in Writer(folder, record).write(prompt, tokens, temperature, top_k, seed):
        if sys.stdout.isatty():  # A model repeats whatever escape codes its data held.
            text = "".join(c if c in "\n\t" else printable(c) for c in text)
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), end="", flush=True)
    print()
