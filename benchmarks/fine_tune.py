"""Fine-tunes a Hugging Face model on two islands, and has transformers alone judge the result.

python -m benchmarks.fine_tune CORPUS.txt [--model distilbert/distilgpt2] [--steps 20]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = 64
HELD_OUT_CHARACTERS = 8000


def held_out_loss(model, text):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model)(rows, labels=rows).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    text = options.corpus.read_text()
    kept, held_out = text[:-HELD_OUT_CHARACTERS], text[-HELD_OUT_CHARACTERS:]
    with tempfile.TemporaryDirectory() as folder:
        train, val, out = (Path(folder, name) for name in ("train.txt", "val.txt", "out"))
        train.write_text(kept)
        val.write_text(held_out)
        command = ["train", "--model", options.model, "--data", train, "--out", out, "--islands", 2]
        command += ["--steps", options.steps, "--context", CONTEXT, "--lr", 1e-4, "--save-every", 0]
        for setting in (f"data.val_path={val}", f"data.cache={folder}/cache", "optimizer.warmup=2"):
            command += ["--set", setting]
        subprocess.run([sys.executable, "-m", "skerry", *map(str, command)], check=True)
        first, second = (json.loads((f / "summary.json").read_text()) for f in (out, out / "island-1"))
        before, after = held_out_loss(options.model, held_out), held_out_loss(out, held_out)
    print(f"held-out loss in transformers: {before:.3f} before, {after:.3f} after {options.steps} steps")
    print(f"islands hold equal weights: {first['weights_hash'] == second['weights_hash']}")
    print(f"island 1 sent {second['sent_bytes'] / 1e6:.1f} MB; {first['seconds']:.0f} s in all")


if __name__ == "__main__":
    main()
