"""A plain DDP script on two hosts hears once of a slow link, and never of a link that keeps up."""

import sys

SCRIPT = """
import sys, threading, time, torch, skerry

world = skerry.init()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
start, done = time.monotonic(), torch.zeros(1)
while not done:
    model(torch.ones(500)).sum().backward()
    time.sleep(0.05)
    watching = any(thread.name == "skerry-slow-link" for thread in threading.enumerate())
    done[0] = not watching or time.monotonic() - start > float(sys.argv[1])
    torch.distributed.all_reduce(done, torch.distributed.ReduceOp.MIN)
print("still watching:", watching)
"""


def start(hosts, seconds):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "h1", "MASTER_PORT": 29500}
    return [
        host.start(sys.executable, "-c", SCRIPT, seconds, env={**variables, "RANK": n})
        for n, host in enumerate(hosts)
    ]


def test_only_the_job_on_the_slow_link_is_told_and_only_once(network):
    jobs = start(network(2, mbit=10), 90), start(network(2), 12)
    slow, fast = ("".join(process.succeed(240) for process in job) for job in jobs)
    assert slow.count("(cause: slow-link)") == 1 and "separate islands" in slow
    assert "slow-link" not in fast and fast.count("still watching: True") == 2
