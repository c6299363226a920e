"""Notes between the ranks of a process group, through torch.distributed's store.

No collective is used, so this works from any thread and beside any backend. The store may hold
the notes of an earlier attempt of the job. So the first rank opens a page under a random name,
each other rank signs it with a random nonce, and trusts it only once it finds that nonce answered.
"""

from __future__ import annotations

import json
import logging
import secrets
import time
from typing import Any, Callable, TypeVar

from ._library import SyncBNError

T = TypeVar("T")

_WARN_AFTER = 10.0
_LONGEST_PAUSE = 0.1
_MOST_NAMED = 8


class Bulletin:
    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._store, self._name, self._timeout = store, name, timeout
        self._page = ""

    def post(self, key: str, value: Any) -> None:
        self._store.set(f"{self._page}/{key}", json.dumps(value))

    def find(self, key: str) -> Any:
        found = self._get(f"{self._page}/{key}")
        return json.loads(found) if found else None

    def _get(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""

    def wait(self, look: Callable[[], T | None], awaited: Callable[[], str]) -> T:
        """Polls, since the store's own wait cannot be interrupted."""
        started, warned = time.monotonic(), False
        while (found := look()) is None:
            waited = time.monotonic() - started
            if waited > self._timeout:
                message = f"timed out: rank {self.rank} waited {self._timeout:g} s for {awaited()}"
                raise SyncBNError(message, "TIMEOUT")
            if waited > _WARN_AFTER and not warned:
                warned = True
                if not any(self.find(f"card/{lower}") for lower in range(self.rank)):
                    logging.getLogger("syncbn_torch").warning(
                        "syncbn: rank %d has waited %g s for %s", self.rank, _WARN_AFTER, awaited()
                    )
            time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
        return found

    def _absentees(self, purpose: str) -> str:
        absent = [0]
        if self._page:
            absent = [rank for rank in range(self.size) if not self.find(f"card/{rank}")] or absent
        names = ", ".join(map(str, absent[:_MOST_NAMED]))
        more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
        return f"rank{'s' * (len(absent) > 1)} {names}{more} to reach {purpose}"

    def agree(self, card: Any, decide: Callable[[list[Any]], list[Any]], purpose: str) -> Any:
        """The first rank turns all ranks' cards into a plan for each. Returns this rank's."""
        signed = {"nonce": secrets.token_hex(8), "card": card}
        if self.rank == 0:
            self._lead(signed, decide, purpose)

        def look() -> Any:
            page = self._get(self._name)
            if page and page != self._page:
                self._page = page
                self.post(f"card/{self.rank}", signed)
            return self.find(f"plan/{signed['nonce']}") if page else None

        return self.wait(look, lambda: self._absentees(purpose))

    def _lead(self, signed: Any, decide: Callable[[list[Any]], list[Any]], purpose: str) -> None:
        self._page = f"{self._name}/{signed['nonce']}"
        self.post("card/0", signed)
        self._store.set(self._name, self._page)
        cards: list[Any] = []

        def look() -> list[Any] | None:
            while len(cards) < self.size and (card := self.find(f"card/{len(cards)}")):
                cards.append(card)
            return cards if len(cards) == self.size else None

        self.wait(look, lambda: self._absentees(purpose))
        for card, plan in zip(cards, decide([card["card"] for card in cards])):
            self.post(f"plan/{card['nonce']}", plan)
