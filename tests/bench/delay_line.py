"""A link between two nodes that delays every packet. Not every kernel has netem."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import time

from ranks import forking

NAME = "slow0"
_SET_INTERFACE, _TAP_WITHOUT_HEADERS = 0x400454CA, 0x1002


def _open_tap(nodes, node):
    nodes.enter(node)
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _SET_INTERFACE, struct.pack("16sH22x", NAME.encode(), _TAP_WITHOUT_HEADERS))
    os.system(f"ip address add 10.99.0.{node + 1}/24 dev {NAME}; ip link set {NAME} up mtu 9000")
    return tap


def _forward_packets(nodes, seconds, is_up):
    first, second = (_open_tap(nodes, node) for node in range(2))
    other, queue = {first: second, second: first}, collections.deque()
    # The ranks keep every core busy.
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    is_up.set()
    while True:
        wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
        for tap in select.select(list(other), [], [], wait)[0]:
            queue.append((time.monotonic() + seconds.value, other[tap], os.read(tap, 65536)))
        while queue and queue[0][0] <= time.monotonic():
            os.write(*queue.popleft()[1:])


@contextlib.contextmanager
def between(nodes):
    """Yields the delay in seconds, which any process may change."""
    seconds, is_up = forking.Value("d", 0, lock=False), forking.Event()
    process = forking.Process(target=_forward_packets, args=(nodes, seconds, is_up), daemon=True)
    process.start()
    try:
        assert is_up.wait(10), "the delay line needs /dev/net/tun and root"
        yield seconds
    finally:
        process.kill()
