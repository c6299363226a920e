"""One membership of a native group."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from typing import Callable, Generator, Iterator

from syncbn_torch._errors import SyncBNError
from syncbn_torch._native.library import Interrupted, Locator, Options, last_error, library

from .frames import locate

_LOCATE = Locator(locate)


class Group:
    """`while_joining` runs ten times a second during the join, and may raise to end it."""

    def __init__(
        self,
        group_id: str,
        rank: int,
        size: int,
        *,
        socket: str,
        timeout: float,
        while_joining: Callable[[], object] | None = None,
    ) -> None:
        self.socket = socket
        self.handle = ctypes.c_void_p()
        self.lock = threading.RLock()
        self.failure_was_raised = self.was_captured = self.is_on_gpu = False
        self._while_waiting = while_joining
        self._interruption: BaseException | None = None
        # It runs on a thread after a failure on a GPU, and asks its argument whether to go on.
        self.after_failure: Callable[[Callable[[], bool]], None] | None = None
        looks = self._look_for_interruptions()
        next(looks)
        self._options = Options(os.fsencode(socket), timeout, Interrupted(looks.__next__))
        status = library.syncbn_join(self.handle, group_id.encode(), rank, size, self._options)
        self._while_waiting = None
        if status:
            raise self._explain(status)
        self.spans_nodes: bool = library.syncbn_node_count(self.handle) > 1
        library.syncbn_set_locator(self.handle, _LOCATE, threading.get_ident())

    def _look_for_interruptions(self) -> Generator[bool, None, None]:
        # Python runs signal handlers as soon as it runs at all, and ctypes would drop what they
        # raise. A function would begin outside its `try`; a generator resumes inside.
        while True:
            try:
                while True:
                    yield self._interruption is not None
                    if self._while_waiting:
                        self._while_waiting()
            except GeneratorExit:
                raise
            except BaseException as interruption:  # noqa: BLE001
                self._interruption = interruption

    def _explain(self, status: int) -> BaseException:
        interruption, self._interruption = self._interruption, None
        return interruption or last_error(status)

    def failure(self, status: int) -> BaseException:
        failure = self._explain(status)
        self.failure_was_raised = self.peek() is not None
        return failure

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        with self.lock:
            status = function(self.handle, *arguments)
            if status:
                raise self.failure(status)

    def reject(self, reason: BaseException) -> None:
        """Tells ranks that make this call properly not to wait for this one."""
        with contextlib.suppress(SyncBNError):
            self.call(library.syncbn_reject, str(reason).encode(errors="replace"))

    def peek(self) -> SyncBNError | None:
        """The failure so far. Any thread, until the group is left."""
        status = library.syncbn_peek(self.handle) if self.handle else 0
        return last_error(status) if status else None

    def has_written_nan(self) -> bool:
        """Any thread, until the group is left."""
        return bool(library.syncbn_peek_results(self.handle))

    def drain(self) -> None:
        """Waits for the group's own work on the GPU. Only an interruption raises."""
        with self.lock:
            status = library.syncbn_check(self.handle)
            if self._interruption:
                self.failure_was_raised = True
                raise self._explain(status)

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """During the block, a thread waits for the group's queued work and leaves. That work may be
        behind a collective that is never matched, so an exception in the block ends the wait."""

        def end() -> None:
            self.take_from_other_threads()
            library.syncbn_check(self.handle)
            # It frees nothing, for which CUDA would wait for the whole device.
            library.syncbn_leave_at_exit(self.handle, 1)
            self.lock.release()

        self.failure_was_raised = True
        thread = threading.Thread(target=end, name="syncbn-ending", daemon=True)
        thread.start()
        try:
            yield
            thread.join()
        except BaseException as interruption:
            self._interruption = interruption
            thread.join()
            self._interruption = None
            raise

    def abort(self, reason: str) -> None:
        library.syncbn_abort(self.handle, reason.encode(errors="replace"))

    def take_from_other_threads(self) -> None:
        """Ends another thread's wait, and takes the lock."""
        if not self.lock.acquire(blocking=False):
            self.abort("the process is leaving while another thread waits")
            self.lock.acquire()

    def leave(self) -> None:
        self.take_from_other_threads()
        handle, self.handle = self.handle, ctypes.c_void_p()
        self.lock.release()
        library.syncbn_leave(handle)
