"""Passes frames between two new tap devices, each a fixed time late: `delay_line.py TAP TAP MILLISECONDS`.

For kernels without netem. It takes TCP's 64 kB frames whole, and so carries a gigabit where vde's wirefilter,
which handles each packet, stops at a fifth of that.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_TSO = 0x01 | 0x02 | 0x04


def tap(name):
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, TUNSETOFFLOAD, CHECKSUMS_AND_TSO)
    return device


def main(first, second, milliseconds):
    near, far, delay, held = tap(first), tap(second), float(milliseconds) / 1000, deque()
    print("ready", flush=True)
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        for device in select.select([near, far], [], [], wait)[0]:
            held.append((time.monotonic() + delay, far if device == near else near, os.read(device, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            try:  # noqa: SIM105 (this loop is the link's speed)
                os.write(*held.popleft()[1:])
            except OSError:
                pass  # The other side is not up yet.


if __name__ == "__main__":
    main(*sys.argv[1:])
