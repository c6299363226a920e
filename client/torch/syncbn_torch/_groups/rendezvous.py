"""How ranks come to be in one native group, with no set-up.

They try the nodes' services, if those all seem fit, and then private daemons. A rank that cannot
join says so in the store, and all give that attempt up together.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any, Callable, TypeVar

from syncbn_torch._errors import SyncBNError, logger

from . import addresses, daemons
from .group import Group
from .placement import Daemon, Kind, Offer, Plan, make_plans
from .store import StoreGroup, innermost
from .timeout import Stopwatch

# All ranks are known to be there by then, so only the network can take this long. It leaves NCCL
# time to start.
JOIN_TIMEOUT = 150.0

T = TypeVar("T")
_warned_of_fallback: list[str] = []


def make_offer(store: Any, timeout: float) -> Offer:
    path, address = daemons.service_socket(), addresses.own_address(innermost(store))
    try:
        service = daemons.probe_service(path, timeout)
    except SyncBNError as error:
        service = Daemon(error=[str(error), error.code])
    return Offer(
        host=socket.gethostname(),
        boot_id=daemons.boot_id(),
        needs_service=bool(os.environ.get("SYNCBN_SOCKET")),
        has_service=os.path.lexists(path),
        service=service,
        private=Daemon(daemon=daemons.identify_private_daemon(), address=address),
    )


class Attempt:
    """To join through one kind of daemon."""

    def __init__(self, ranks: StoreGroup, kind: Kind, plan: Plan) -> None:
        self._ranks, self._plan, self._place = ranks, plan, plan[kind]
        self._kind: Kind = kind
        self._stopwatch, self._next_check = Stopwatch(), Stopwatch.STEP

    def _raise_others_error(self) -> None:
        # The store's process may have joined and ended already. The daemon tells of that.
        error = None
        with contextlib.suppress(RuntimeError):
            error = self._ranks.get(f"{self._kind}/error")
        if error:
            raise SyncBNError(*error)

    def _check(self) -> float:
        waited = self._stopwatch.read()
        if waited >= self._next_check:
            self._next_check = waited + self._ranks.pause(waited)
            self._raise_others_error()
        if waited > JOIN_TIMEOUT:
            message = (
                f"all ranks are here, but their daemons did not meet within {JOIN_TIMEOUT:g} s; "
                "see the daemons' logs"
            )
            raise SyncBNError(message, "NETWORK")
        return waited

    def share(self, name: str, maker: int, make: Callable[[], T]) -> T:
        """Returns what the rank `maker` makes."""
        key = f"{self._kind}/{name}/{maker}"
        if maker == self._ranks.rank:
            self._ranks.set(key, made := make())
            return made
        while (made := self._ranks.get(key)) is None:
            self._stopwatch.sleep(self._ranks.pause(self._check()))
        return made

    def _start_daemon(self, held: contextlib.ExitStack, own_address: str | None) -> Daemon:
        address = None
        if self._place["spans_daemons"]:
            address = addresses.choose(own_address, self._plan["reachable"])
        return held.enter_context(daemons.private_daemon(address, self._plan["key"]))

    def _join(self, offer: Offer) -> Group:
        place, daemon = self._place, offer[self._kind]
        with contextlib.ExitStack() as held:
            if self._kind == "private":
                address = daemon["address"]
                daemon = self.share(
                    "daemon", place["local_leader"], lambda: self._start_daemon(held, address)
                )
            coordinator = daemon["coordinator"] if place["spans_daemons"] else None
            return Group(
                self.share("id", place["leader"], lambda: daemons.new_id(coordinator)),
                place["rank"],
                place["size"],
                socket=daemon["socket"],
                timeout=self._ranks.timeout,
                while_joining=self._check,
            )

    def run(self, offer: Offer) -> Group:
        if "error" in self._place:
            raise SyncBNError(*self._place["error"])
        try:
            return self._join(offer)
        except (SyncBNError, OSError) as error:
            self._raise_others_error()
            code = getattr(error, "code", "SYSTEM")
            message = f"rank {self._ranks.rank} on {offer['host']} cannot join: {error}"
            with contextlib.suppress(RuntimeError):
                self._ranks.set(f"{self._kind}/error", [message, code])
            raise SyncBNError(message, code) from None


def meet(ranks: StoreGroup, *, by_host: bool, purpose: str) -> Group:
    offer = make_offer(ranks.store, ranks.timeout)
    plan = ranks.agree(offer, lambda offers: make_plans(offers, by_host), purpose)
    try:
        return Attempt(ranks, "service", plan).run(offer)
    except SyncBNError as error:
        if plan["needs_service"]:
            message = f"SYNCBN_SOCKET is set, so no private daemon is started, but {error}"
            raise SyncBNError(message, error.code) from None
        if plan["has_service"] and ranks.rank == 0 and not _warned_of_fallback:
            _warned_of_fallback.append(str(error))
            logger.warning(
                "syncbn: this job gets private daemons in place of the service, since %s", error
            )
    return Attempt(ranks, "private", plan).run(offer)
