"""Saves that go wrong, for test_damage.py: MISHAP FOLDER."""

import os
import shutil
import signal
import sys
from pathlib import Path

from torch import nn

from skerry import log
from skerry.checkpoint import Checkpoints, Keeper, folder

mishap, root = sys.argv[1], Path(sys.argv[2])
log.configure()
model = nn.Linear(200, 200)


def save(keeper, steps):
    nn.init.constant_(model.weight, steps)
    keeper.save(steps, {})
    keeper._thread.join()


def killed_in(module, function):
    keeper = Keeper(Checkpoints(root / function, keep=1), model, {}, None)
    save(keeper, 1)
    original = getattr(module, function)

    def die(path, *args, **kwargs):
        if function == "rmtree" and "step" not in path.name:
            return original(path, *args, **kwargs)
        next(path.glob("*.safetensors")).write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(module, function, die)
    save(keeper, 2)


if mishap == "kill":
    for place in [(folder, "hand_in"), (folder, "commit"), (shutil, "rmtree")]:
        if not (child := os.fork()):
            killed_in(*place)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
elif mishap == "full":
    keeper = Keeper(Checkpoints(root, keep=1), model, {}, None)
    save(keeper, 1)
    (root / "filler").write_bytes(bytes(shutil.disk_usage(root).free - 50_000))
    save(keeper, 2)
    print(
        "when full:",
        Checkpoints(root).weights()["weight"].mean().item(),
        *sorted(os.listdir(root / "island")),
    )
    (root / "filler").unlink()
    save(keeper, 3)
    print("with room:", Checkpoints(root).weights()["weight"].mean().item())
elif mishap == "hold":
    keeper = Keeper(Checkpoints(root, keep=1), model, {}, None)
    save(keeper, 7)
    print("holding")
    signal.pause()
