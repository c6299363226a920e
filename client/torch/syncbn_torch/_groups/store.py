"""Messages between the ranks of a process group, through torch.distributed's store.

No collective is used, so this works from any thread and beside any backend. Anyone may read the
store, so all but the ranks' offers is encrypted.

The store may hold the entries of an earlier attempt of the job, so rank 0 opens a round under a
random name. Each rank makes its offer in the latest round, and waits at an inbox of its own. If
that round was an old one, rank 0 tells it so on opening the next. So the number of a rank's
requests depends neither on the group's size nor on how late the others are.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import secrets
import threading
from typing import Any, Callable, Iterator

import torch.distributed as dist

from syncbn_torch._errors import logger

from .crypto import KEY_SIZE, KeyPair, seal
from .timeout import Stopwatch, timed_out

_WARN_AFTER = 10.0
_BLOCK_AFTER = 2.0
_MOST_NAMED = 8
_BATCH = 1024
_NOTHING = "-"


def innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


@contextlib.contextmanager
def _watch(store: Any, key: str) -> Iterator[threading.Event]:
    """Waits for the key on a thread, and on a new connection: the store's wait cannot be
    interrupted, and holds up all other users of its connection."""
    has_ended = threading.Event()

    def wait() -> None:
        tcp: Any = dist.TCPStore  # type: ignore[attr-defined]
        # The caller's next request raises the error again.
        with contextlib.suppress(RuntimeError):
            own = tcp(store.host, store.port) if isinstance(store, tcp) else store
            own.wait([key], datetime.timedelta(days=20))
        has_ended.set()

    thread = threading.Thread(target=wait, name="syncbn-rendezvous", daemon=True)
    thread.start()
    try:
        yield has_ended
    finally:
        if not has_ended.is_set():
            with contextlib.suppress(RuntimeError):
                store.compare_set(key, "", _NOTHING)
        thread.join(1)


class StoreGroup:
    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self._name, self._nonce = name, secrets.token_hex(6)
        self.round = ""  # the start of its keys
        self._keys = KeyPair()  # this rank's, and the group's once the plan has come
        self._has_warned = False
        # It may raise to end a wait.
        self.while_waiting: Callable[[], None] = lambda: None

    def pause(self, waited: float) -> float:
        """Between two polls. It keeps the store's load the same for any number of ranks."""
        return 0.001 + self.size * 25e-6 + waited / 3

    def _read(self, key: str) -> str:
        return str(self.store.compare_set(key, "", _NOTHING).decode())

    def _latest_round(self) -> str:
        return f"{self._name}/{self._read(self._name)}"

    def _arrivals(self) -> dict[int, str]:
        """The nonce of each rank that has made an offer in this round."""
        entries = (entry.split(":") for entry in self._read(f"{self.round}/ranks").split(",")[1:])
        return {int(rank): nonce for rank, nonce in entries}

    def _inbox(self, rank: int, nonce: str) -> str:
        """In the innermost store, since a new connection knows no prefix."""
        return f"{self.round}/inbox/{rank}/{nonce}"

    def _deliver(self, messages: dict[str, str | bytes]) -> None:
        keys, values = list(messages), list(messages.values())
        for at in range(0, len(keys), _BATCH):
            innermost(self.store).multi_set(keys[at : at + _BATCH], values[at : at + _BATCH])

    def _describe_absent(self, purpose: str) -> str:
        here = self._arrivals()
        absent = [rank for rank in range(self.size) if rank not in here] if 0 in here else []
        names = ", ".join(map(str, absent[:_MOST_NAMED] or [0]))
        more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
        return f"rank{'s' * (len(absent) > 1)} {names}{more} to reach {purpose}"

    def _check_time(self, stopwatch: Stopwatch, purpose: str) -> float:
        self.while_waiting()
        waited = stopwatch.read()
        if waited > self.timeout:
            who, absent = f"rank {self.rank}", self._describe_absent(purpose)
            raise timed_out(who, self.timeout, f"for {absent}")
        if waited > _WARN_AFTER and not self._has_warned:
            self._has_warned = True
            if self.store.add(f"{self.round}/warned", 1) == 1:
                logger.warning(
                    "syncbn: rank %d has waited %g s for %s",
                    *(self.rank, _WARN_AFTER, self._describe_absent(purpose)),
                )
        return waited

    def open_round(self) -> None:
        """Only on rank 0."""
        self.round = self._latest_round()
        self.store.set(self._name, self._nonce)
        self._deliver({self._inbox(*rank): _NOTHING for rank in self._arrivals().items()})

    def send_offer(self, offer: object) -> None:
        entry = json.dumps({"nonce": self._nonce, "key": self._keys.public.hex(), "offer": offer})
        # Rank 0 may have opened a round just before this offer was listed.
        while (latest := self._latest_round()) != self.round:
            self.round = latest
            self.store.set(f"{latest}/offer/{self.rank}", entry)
            self.store.append(f"{latest}/ranks", f",{self.rank}:{self._nonce}")

    def send_plans(self, make_plans: Callable[[list[Any]], list[Any]]) -> bool:
        """Only on rank 0. Returns False while an offer is missing."""
        if len(self._arrivals()) < self.size:
            return False
        keys = [f"{self.round}/offer/{rank}" for rank in range(self.size)]
        batches = (
            self.store.multi_get(keys[at : at + _BATCH]) for at in range(0, self.size, _BATCH)
        )
        entries = [json.loads(entry) for batch in batches for entry in batch]
        plans, seed = make_plans([entry["offer"] for entry in entries]), secrets.token_hex(KEY_SIZE)
        self._deliver(
            {
                self._inbox(rank, entry["nonce"]): seal([seed, plan], bytes.fromhex(entry["key"]))
                for rank, (entry, plan) in enumerate(zip(entries, plans))
            }
        )
        return True

    def receive_plan(self, stopwatch: Stopwatch, purpose: str) -> Any:
        """None means that the offer is needed again."""
        store, inbox = innermost(self.store), self._inbox(self.rank, self._nonce)
        has_blocked = False
        while not store.check([inbox]):
            waited = self._check_time(stopwatch, purpose)
            if waited < _BLOCK_AFTER or has_blocked:
                stopwatch.sleep(min(self.pause(min(waited, _BLOCK_AFTER)), self.timeout - waited))
                continue
            has_blocked = True
            with _watch(store, inbox) as has_ended:
                while not has_ended.wait(Stopwatch.STEP):
                    self._check_time(stopwatch, purpose)
        box = store.get(inbox)
        if box == _NOTHING.encode():
            return None
        seed, plan = self._keys.open(box)
        self._keys = KeyPair(bytes.fromhex(seed))
        return plan

    def agree(
        self, offer: object, make_plans: Callable[[list[Any]], list[Any]], purpose: str
    ) -> Any:
        """Rank 0 turns all ranks' offers into a plan for each. Returns this rank's."""
        stopwatch, plan = Stopwatch(), None
        if self.rank == 0:
            self.open_round()
        while plan is None:
            self.send_offer(offer)
            while self.rank == 0 and not self.send_plans(make_plans):
                stopwatch.sleep(self.pause(min(self._check_time(stopwatch, purpose), 0.3)))
            plan = self.receive_plan(stopwatch, purpose)
        return plan

    def set(self, key: str, value: object) -> None:
        """This and `get` are for after `agree`."""
        self.store.set(f"{self.round}/{key}", seal(value, self._keys.public))

    def get(self, key: str) -> Any:
        key = f"{self.round}/{key}"
        return self._keys.open(self.store.get(key)) if self.store.check([key]) else None
