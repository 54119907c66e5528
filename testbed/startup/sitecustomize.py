"""On every child's path. The cycle collector otherwise takes a quarter of a short torch program's time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
