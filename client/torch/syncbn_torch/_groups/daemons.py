"""The daemons that a rank can use: the node's service, or a private one."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import subprocess
import threading
from pathlib import Path
from typing import Iterator

from syncbn_torch._errors import SyncBNError
from syncbn_torch._native.library import ID_SIZE, NATIVE, Options, check, library

from .placement import Daemon

CONTROL = str(NATIVE / "bin" / "syncbnctl")
SERVICE_SOCKET = "/run/syncbn/syncbnd.sock"
_PROBE_TIMEOUT = 10.0


def new_id(coordinator: str | None) -> str:
    place = ctypes.create_string_buffer(ID_SIZE)
    check(library.syncbn_new_id_at(place, coordinator.encode() if coordinator else None))
    return place.value.decode()


def boot_id() -> str:
    """The same in all containers of a host."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identify_private_daemon() -> str:
    """The same for all processes that can share one."""
    network = Path("/proc/self/ns/net").stat().st_ino
    return f"{boot_id()} {socket.gethostname()} {network} {os.geteuid()}"


def service_socket() -> str:
    return os.environ.get("SYNCBN_SOCKET") or SERVICE_SOCKET


def probe_service(path: str, timeout: float) -> Daemon:
    coordinator = ctypes.create_string_buffer(ID_SIZE)
    options = Options(os.fsencode(path), min(timeout, _PROBE_TIMEOUT))
    check(library.syncbn_probe(ctypes.byref(options), coordinator))
    # Containers may see one socket under different names.
    file = None if path.startswith("@") else Path(path).stat()
    identity = f"{file.st_dev} {file.st_ino}" if file else f"{identify_private_daemon()} {path}"
    return {
        "socket": path,
        "daemon": f"{boot_id()} {identity}",
        "coordinator": coordinator.value.decode(),
    }


def _file_in_memory(text: str) -> int:
    # Not every build of Python has os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"syncbn-private", 1)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make a file in memory")
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, text.encode())
    return descriptor


def _configure(files: contextlib.ExitStack, address: str, key: str) -> tuple[str, list[int]]:
    """Returns HOST:PORT, and the descriptors to pass on, of which the first is the file."""
    is_v6 = ipaddress.ip_address(address).version == 6
    # Bound but not listening, this keeps the port for the daemon and for any successor.
    holder = files.enter_context(socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    listen = f"{f'[{address}]' if is_v6 else address}:{holder.getsockname()[1]}"
    key_file = _file_in_memory(key)
    files.callback(os.close, key_file)
    config = _file_in_memory(f"[cluster]\nlisten = {listen}\nkey_file = /proc/self/fd/{key_file}\n")
    files.callback(os.close, config)
    return listen, [config, key_file, holder.fileno()]


@contextlib.contextmanager
def private_daemon(address: str | None, key: str) -> Iterator[Daemon]:
    """Starts a daemon, with a port on `address` if there is one. It has no files. After the block
    it lasts as long as it has ranks, and is started again if it is killed."""
    command = [CONTROL, "keep"]
    listen = ""
    descriptors: list[int] = []
    with contextlib.ExitStack() as files:
        if address:
            listen, descriptors = _configure(files, address, key)
            command.append(f"/proc/self/fd/{descriptors[0]}")
        keeper = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
    threading.Thread(target=keeper.wait, name="syncbn-reaper", daemon=True).start()
    assert keeper.stdin
    assert keeper.stdout
    with keeper.stdin, keeper.stdout:
        name = keeper.stdout.readline().decode().strip()
        if not name:
            message = "a private daemon did not start; its reason is on standard error"
            raise SyncBNError(message, "DAEMON")
        yield {"socket": name, "coordinator": listen}
