"""Real hosts and shaped links on one Linux machine, for the tests and the benchmarks."""

from testbed.network import Host, Network, missing_for_network
from testbed.process import Process, clean_environment, free_port, wait_until
from testbed.warm import Script

__all__ = [
    "Host",
    "Network",
    "Process",
    "Script",
    "clean_environment",
    "free_port",
    "missing_for_network",
    "wait_until",
]
