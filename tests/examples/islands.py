"""Starts a script as real islands on loopback, the way any launcher would."""

from testbed.process import free_port


def start_island(script, command, port, index, islands, ranks=1, **env):
    """Returns rank 0's process, then the others'. `index` is None for an island that joins late."""
    env |= {
        "GLOBAL_ADDR": "127.0.0.1",
        "GLOBAL_PORT": port,
        "GLOBAL_WORLD_SIZE": islands,
        "GLOBAL_RANK": index,
    }
    env |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
    }
    return [script(*command, env=env | {"RANK": r, "LOCAL_RANK": r}) for r in range(ranks)]


def run_islands(script, command, shapes):
    """Runs one island for each number of ranks in `shapes`, and returns each rank 0's output."""
    port = free_port()
    islands = [start_island(script, command, port, i, len(shapes), ranks) for i, ranks in enumerate(shapes)]
    return [[rank.succeed(240) for rank in island][0] for island in islands]  # noqa: RUF015 (waits for all)
