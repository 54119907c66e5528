import pytest

from tests.trainer.runs import PROSE, kill_after_checkpoint, metrics, small, summary


@pytest.mark.parametrize("options", [(), ("--shard", "--model", "llama-tiny", "--optimizer", "muon")])
def test_islands_are_killed_and_resume_and_the_model_writes(spawn, gpu, tmp_path, options):
    def skerry(*arguments):
        return spawn("skerry", *arguments, env=gpu | {"XDG_CACHE_HOME": tmp_path / "cache"}, cwd=tmp_path)

    out = tmp_path / "out"
    (tmp_path / "text.txt").write_text(PROSE)
    command = ["train", "--data", "text.txt", "--islands", 2, "--steps", 500, "--save-every", 50, *options]
    command += ["--every", 20, *small(model__dropout=0.1)]
    kill_after_checkpoint(skerry(*command), out, islands=2)
    assert "on cuda" in skerry(*command).succeed(240)
    first, second = summary(out), summary(out / "island-1")
    assert first["resumed_from"] >= 50
    assert first["weights_hash"] == second["weights_hash"]
    assert first["val_loss"] < metrics(out, "train")[0]["loss"] - 1
    assert "The " in skerry("sample", out, "--prompt", "The ", "--tokens", 20).succeed()
