"""Runs that are killed with -9, and started again."""

from pathlib import Path

from tests.trainer.runs import kill_after_checkpoint, metrics, small, summary

OUT = Path("out")


def test_a_resumed_run_matches_an_unbroken_one_exactly(skerry, text):
    command = ["train", "--data", text, "--steps", 400, "--save-every", 20, *small(model__dropout=0.1)]
    unbroken = skerry(*command, "--out", "unbroken")
    kill_after_checkpoint(skerry(*command), OUT)
    with (OUT / "metrics.jsonl").open("a") as stream:
        stream.write('{"version": 1, "kind": "tra')  # What a power cut can leave.
    assert "newest checkpoint" in skerry("sample", "--tokens", 5).succeed()
    skerry(*command).succeed(240)
    unbroken.succeed(240)

    weights = Path("unbroken/model.safetensors").read_bytes()
    assert summary(OUT)["resumed_from"] in range(20, 400, 20)
    assert (OUT / "model.safetensors").read_bytes() == weights
    resumed, whole = ([(m["step"], m["loss"]) for m in metrics(f, "train")] for f in (OUT, Path("unbroken")))
    assert resumed == whole

    other = skerry(*command, "--seed", 5)
    assert (other.wait(), "holds a different run" in other.output) == (2, True)
    before = summary(OUT)
    skerry(*command).succeed(240)
    assert (summary(OUT)["resumed_from"], summary(OUT)["tokens"]) == (400, before["tokens"])
    assert (OUT / "model.safetensors").read_bytes() == weights


def test_sharded_islands_resume_as_more_and_then_fewer_plain_ones(skerry, text):
    command = ["train", "--data", text, "--save-every", 20, "--every", 10, *small()]
    kill_after_checkpoint(skerry(*command, "--steps", 150, "--islands", 2, "--ranks", 2, "--shard"), OUT, 2)
    first_loss = metrics(OUT, "train")[0]["loss"]

    skerry(*command, "--steps", 150, "--islands", 3).succeed(240)
    results = [summary(folder) for folder in (OUT, OUT / "island-1", OUT / "island-2")]
    start = results[0]["resumed_from"]
    assert 20 <= start < 150 <= results[0]["steps"]
    assert len({(result["weights_hash"], result["resumed_from"]) for result in results}) == 1
    assert next(m["loss"] for m in metrics(OUT, "train") if m["step"] > start) < first_loss - 0.3

    skerry(*command, "--steps", 250).succeed(240)
    assert summary(OUT)["resumed_from"] >= 150
    assert summary(OUT)["val_loss"] < results[0]["val_loss"]
    steps = [line["step"] for line in metrics(OUT)]
    assert (steps, steps[-1]) == (sorted(steps), 250)
