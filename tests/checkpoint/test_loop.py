"""kill -9 and resume in a user's loop, through the public interface."""

import json
import re
import shutil
from pathlib import Path

from testbed.process import free_port
from tests.examples.islands import run_islands, start_island

LOOP = Path(__file__).with_name("loop.py")


def result(output):
    return json.loads(re.search(r"finished (\{.*\})", output)[1])


def paused_after_second_save(process):
    process.expect(r"Saved step [45]\d ")
    return json.loads(process.expect(r"paused (\{.*\})")[1])


def test_a_lone_island_killed_and_resumed_matches_an_unbroken_one(script, tmp_path):
    unbroken = script(LOOP, tmp_path / "unbroken", 0)
    killed = script(LOOP, tmp_path / "killed", 50)
    paused_after_second_save(killed)
    killed.kill_tree()
    resumed = result(script(LOOP, tmp_path / "killed", 0).succeed())
    assert resumed["resumed_from"] == 40
    assert resumed["weights"] == result(unbroken.succeed())["weights"]


def test_after_all_islands_die_the_run_resumes_from_the_one_with_the_newest_state(script, tmp_path):
    port = free_port()
    islands = [start_island(script, [LOOP, tmp_path, 50], port, index, 2)[0] for index in range(2)]
    before = [paused_after_second_save(island) for island in islands]
    for island in islands:
        island.kill_tree()
    shutil.rmtree(max(tmp_path.glob("0/*/step-*")))
    newest = int(max(tmp_path.glob("1/*/step-*")).name.removeprefix("step-"))

    after = [result(output) for output in run_islands(script, [LOOP, tmp_path, 0], [1, 1])]
    # Island 0 borrows the optimizer and its step from island 1, which does not stand still for that.
    assert after[0]["start"] >= after[1]["start"] == newest >= 40
    for seen in after:
        assert (seen["resumed_from"], seen["schedule"]) == (newest, seen["start"])
        assert seen["first_loss"] < before[0]["first_loss"] / 2
    assert after[0]["weights"] == after[1]["weights"]
    # Island 0 lost its own note of the data after step 20, but neither may go back to the start.
    for first, second in zip(before, after, strict=True):
        assert not [batch for batch in second["data"] if batch in first["data"][:10]]
