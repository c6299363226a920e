"""The address that a job itself uses on this node."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
from typing import Any

from syncbn_torch._errors import SyncBNError

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR
_ANY_PORT = 9


def _of_named_interface() -> str | None:
    names = [name for _, name in socket.if_nameindex()]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        value = os.environ.get(variable, "")
        # NCCL takes prefixes, unless the list starts with "=".
        by_prefix = variable.startswith("NCCL") and not value.startswith("=")
        for wanted in filter(None, [] if value.startswith("^") else value.lstrip("=").split(",")):
            for name in sorted(names):
                if name == wanted or (by_prefix and name.startswith(wanted)):
                    with contextlib.suppress(OSError), socket.socket() as probe:
                        request = name.encode().ljust(40, b"\0")
                        return socket.inet_ntoa(
                            fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)[20:24]
                        )
    return None


def _leading_to(host: str) -> str | None:
    """Asks the routing table, and sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(
            host, _ANY_PORT, type=socket.SOCK_DGRAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                source = str(probe.getsockname()[0])
                if not ipaddress.ip_address(source.partition("%")[0]).is_link_local:
                    return source
    return None


def is_reachable(address: str | None) -> bool:
    return bool(address) and not ipaddress.ip_address(str(address)).is_loopback


def own_address(store: Any) -> str | None:
    """That of the interface that the backends are told to use, or else the one that leads to the
    store. On the store's own node that may be loopback."""
    return _of_named_interface() or _leading_to(getattr(store, "host", socket.gethostname()))


def choose(own: str | None, another: str | None) -> str:
    """`another` is a reachable address of any of the job's nodes."""
    chosen = own if is_reachable(own) or not another else _leading_to(another)
    if not chosen:
        message = "cannot tell which address this job uses; set GLOO_SOCKET_IFNAME"
        raise SyncBNError(message, "NETWORK")
    return chosen
