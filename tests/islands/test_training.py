"""Islands of any shape end with one model."""

import sys

import torch

from tests.islands import reference
from tests.islands.job import Job, agree, began, lines, result, rounds


def test_three_islands_through_one_port_whatever_their_seeds_and_order(network, tmp_path):
    job = Job(network(3, mbit=20), 3, tmp_path, total=240, every=80, width=256).star()
    late = [job.start(index, seed=index) for index in (2, 1)]
    late[0].expect("Waiting for island 0 at .*refused")
    islands = [job.start(0), *late]
    results = agree(islands)
    torch.manual_seed(0)
    assert {one["began"]["hash"] for one in results} == {reference.first_hash(256)}
    assert all(one["rounds"] >= 4 for one in results)
    assert {line["owners"] for line in lines(islands[0])} == {1}
    firsts = [{line["batch"] for line in lines(island)} for island in islands]
    assert len(set.union(*firsts)) == sum(map(len, firsts))
    assert "a secret of the test" not in "".join(island.output for island in islands)


def test_fsdp2_over_two_hosts_with_ddp_and_a_lone_process(network, tmp_path):
    # Widths of 65 and 1 shard unevenly: rank 1 holds none of the last layer.
    hosts = network(4)
    job = Job(hosts, 3, tmp_path, total=120, every=40)
    sharded = job.start_ranks(0, hosts[:2], wrap="fsdp")
    replicated = job.start_ranks(1, [hosts[2], hosts[2]], wrap="ddp", seed=1)
    lone = job.start(2, hosts[3], seed=2)
    results = agree([*sharded, *replicated, lone], below=0.2)
    assert len({one["began"]["hash"] for one in results}) == 1
    assert {"island-1 joined: 2 ranks, DDP, cpu", "island-2 joined: 1 rank, cpu"} <= set(results[0]["events"])


def test_an_island_that_both_replicates_and_shards(network, tmp_path):
    hosts = network(2)
    job = Job(hosts, 2, tmp_path, total=60)
    agree([job.start(0), *job.start_ranks(1, [hosts[1]] * 4, wrap="hsdp", seed=1)], below=0.3)


def test_rounds_lengthen_on_a_link_that_is_too_slow(network, tmp_path):
    job = Job(network(2, mbit=1), 2, tmp_path, width=500, every=5, pace=0.05)
    islands = [job.start(0), job.start(1)]
    islands[0].expect(r"rounds now last about \d+ steps instead of 5")
    job.finish(*islands, below=0.3)
    assert islands[0].output.count("rounds now last") == 1


def test_islands_that_grew_apart_in_a_short_run_on_a_slow_link_end_with_one_islands_model(network, tmp_path):
    job = Job(
        network(2, mbit=0.5), 2, tmp_path, every=None, total=100, width=200, depth=4, lr=0.01, pace=0.005
    )
    islands = [job.start(index, env={"SKERRY_MAX_RATE": "50kbit"}) for index in range(2)]
    leader, follower = agree(islands, below=1)
    assert "island-0: merges are too rare" in islands[1].output
    assert max(leader["moved"]) < 0.15 and max(follower["moved"]) > 0.5


def test_the_defaults_merge_often_where_only_a_coordinator_merges(network, tmp_path):
    hosts = network(3)
    job = Job(hosts, 2, tmp_path, every=None, width=96, depth=4, pace=0.4).star()
    command = [sys.executable, "-m", "skerry", "coordinator"]
    coordinator = hosts[0].start(*command, env=job.env | {"GLOBAL_WORLD_SIZE": 2})
    islands = [job.start(index, hosts[index + 1]) for index in range(2)]
    for process in (*islands, coordinator):
        assert int(process.expect(r"merged every (\d+) steps. This site sends about")[1]) < 80
    job.finish(*islands, below=0.5)
    coordinator.succeed()


def test_classic_diloco_matches_a_plain_reference(network, tmp_path):
    job = Job(network(2), 2, tmp_path, folder_for_weights=str(tmp_path))
    islands = [
        job.start(0, script="reference.py"),
        *job.start_ranks(1, [job.hosts[1]] * 2, script="reference.py"),
    ]
    for index, island in enumerate(islands):
        island.succeed()
        torch.testing.assert_close(
            torch.load(tmp_path / f"{index}.pt"), reference.by_hand(), rtol=1e-5, atol=1e-6
        )


def test_tied_frozen_batchnorm_bf16_scaler_accumulation_schedule_and_evaluation(network, tmp_path):
    hosts = network(2)
    job = Job(hosts, 2, tmp_path)
    islands = [*job.start_ranks(0, [hosts[0]] * 2, script="awkward.py"), job.start(1, script="awkward.py")]
    results = [result(island) for island in islands]
    assert len({one["hash"] for one in results}) == 1
    for one in results:
        assert one["frozen"] == results[0]["frozen at first"]
        assert one["tied"] and one["statistics moved"] and one["bf16 moved"]
        assert one["skipped"] >= 1
        assert one["schedule"] == one["steps"] == 120
        assert one["loss"] < one["first loss"] / 2


def test_saved_state_moves_the_whole_run(network, tmp_path):
    job, saved = Job(network(2), 2, tmp_path, pace=0.01), str(tmp_path / "state.pt")
    agree([job.start(0, total=150, save=saved), job.start(1, total=150)])
    # Only island 1 has the file, and neither model is loaded by hand.
    islands = [job.start(0, seed=5), job.start(1, seed=6, load=saved)]
    assert began(islands[1])["steps"] >= 150
    restored = reference.hash_of(torch.load(saved)["outer"], 65)
    assert began(islands[1])["hash"] == restored
    islands[0].expect(r"^step (1[5-9]\d|[2-9]\d\d) ")
    job.finish(*islands)


def test_a_sharded_island_unfreezes_and_a_joiner_and_a_coordinator_follow(network, tmp_path):
    hosts = network(3)
    job = Job(hosts, 1, tmp_path, frozen=True, every=40)
    hosts[0].start(sys.executable, "-m", "skerry", "coordinator", env=job.env | {"GLOBAL_WORLD_SIZE": 1})
    ranks = job.start_ranks(0, [hosts[1]] * 2, wrap="fsdp", at={"30": "unfreeze"})
    ranks[0].expect("island-0 unfroze weights: 2 more tensors")
    rounds(ranks[0], 4)
    joiner = job.start(None, hosts[2])
    rounds(joiner, 4, islands=3)
    results = job.finish(*ranks, joiner)
    assert not [event for event in results[0]["events"] if "repaired" in event or "reset" in event]
