"""How ranks come to be in one native group, with no set-up.

Each says what its node offers. The first rank plans both ways: through the nodes' services, if
they all seem fit, and through private daemons. A rank that cannot follow a way says so, and all
give it up together.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections import Counter
from typing import Any, Callable

from . import _address, _daemons
from ._bulletin import Bulletin
from ._group import Group
from ._library import SyncBNError

# All ranks are known to be there by then, so only the network can take this long. It leaves NCCL
# time to start.
JOIN_PATIENCE = 150.0


def _write_card(store: Any, timeout: float) -> dict[str, Any]:
    card: dict[str, Any] = {
        "host": socket.gethostname(),
        "insists": bool(os.environ.get("SYNCBN_SOCKET")),
        "private": {"node": _daemons.identify_node(), "address": _address.own_address(store)},
    }
    try:
        card["service"] = _daemons.probe_service(timeout)
    except SyncBNError as error:
        card["problem"] = [str(error), error.code]
    return card


def _seat(offers: list[dict[str, Any]], by_node: bool) -> list[dict[str, Any]]:
    """Gives each rank its place in its group, and the first rank of its node."""
    nodes = [offer["node"] for offer in offers]
    sizes = Counter(nodes)
    seen: Counter[str] = Counter()
    firsts: dict[str, tuple[int, str]] = {}
    shared_id = _daemons.new_id(None)
    seats = []
    for rank, node in enumerate(nodes):
        first, own_id = firsts.setdefault(node, (rank, _daemons.new_id(None)))
        place = (seen[node], sizes[node], own_id) if by_node else (rank, len(nodes), shared_id)
        spans = not by_node and len(sizes) > 1
        seats.append({**dict(zip(("rank", "size", "id"), place)), "first": first, "spans": spans})
        seen[node] += 1
    return seats


def _plan_service(cards: list[Any], by_node: bool) -> list[dict[str, Any]]:
    def unfit(rank: int, problem: str, code: str) -> list[dict[str, Any]]:
        where = f"rank {rank} on {cards[rank]['host']}"
        message = (
            f"SYNCBN_SOCKET is set, so no private daemon is started, but for {where}: {problem}"
        )
        return [{"problem": [message, code]}] * len(cards)

    for rank, card in enumerate(cards):
        if "problem" in card:
            return unfit(rank, *card["problem"])
    offers = [card["service"] for card in cards]
    seats = _seat(offers, by_node)
    for rank, (seat, offer) in enumerate(zip(seats, offers)):
        if seat["spans"] and not offer["coordinator"]:
            problem = f"the job spans nodes, and the daemon at {offer['socket']} has no [cluster]"
            return unfit(rank, problem, "NETWORK")
        seat.update(socket=offer["socket"], coordinator=offers[0]["coordinator"])
    return seats


def _plan(cards: list[Any], by_node: bool) -> list[Any]:
    offers = [card["private"] for card in cards]
    addresses = [offer["address"] for offer in offers]
    cluster = {
        "key": secrets.token_hex(32),
        "landmark": next(filter(_address.is_reachable, addresses), None),
    }
    insists = any(card["insists"] for card in cards)
    return [
        {"service": service, "private": None if insists else {**private, **cluster}}
        for service, private in zip(_plan_service(cards, by_node), _seat(offers, by_node))
    ]


class _Attempt:
    def __init__(self, bulletin: Bulletin, way: str, timeout: float) -> None:
        self.bulletin, self.way, self.timeout = bulletin, way, timeout

    def _look_for_trouble(self) -> None:
        # The store's process may have joined and ended already. The daemon tells of that.
        trouble = None
        with contextlib.suppress(RuntimeError):
            trouble = self.bulletin.find(f"{self.way}/trouble")
        if trouble:
            raise SyncBNError(*trouble)

    def run(self, follow: Callable[[], Group]) -> Group:
        try:
            return follow()
        except (SyncBNError, OSError) as error:
            self._look_for_trouble()
            code = getattr(error, "code", "SYSTEM")
            message = f"rank {self.bulletin.rank} on {socket.gethostname()} cannot join: {error}"
            with contextlib.suppress(RuntimeError):
                self.bulletin.post(f"{self.way}/trouble", [message, code])
            raise SyncBNError(message, code) from None

    def join(self, seat: dict[str, Any], path: str, coordinator: str) -> Group:
        deadline = time.monotonic() + JOIN_PATIENCE

        def while_joining() -> None:
            self._look_for_trouble()
            if time.monotonic() > deadline:
                message = (
                    f"all ranks are here, but did not meet at {coordinator or path} within "
                    f"{JOIN_PATIENCE:g} s; see the daemons' logs"
                )
                raise SyncBNError(message, "NETWORK")

        group_id = f"{seat['id']}@{coordinator}" if seat["spans"] else seat["id"]
        return Group(
            group_id,
            seat["rank"],
            seat["size"],
            socket=path,
            timeout=self.timeout,
            while_joining=while_joining,
        )

    def await_daemon(self, starter: int) -> Any:
        def look() -> Any:
            self._look_for_trouble()
            return self.bulletin.find(f"daemon/{starter}")

        return self.bulletin.wait(look, lambda: f"rank {starter} to start a private daemon")

    def join_privately(self, seat: dict[str, Any], address: str | None) -> Group:
        with contextlib.ExitStack() as held:
            if seat["first"] == self.bulletin.rank:
                listen = _choose_address(address, seat["landmark"]) if seat["spans"] else None
                daemon = held.enter_context(_daemons.private_daemon(listen, seat["key"]))
                self.bulletin.post(f"daemon/{seat['first']}", daemon)
            path = self.await_daemon(seat["first"])["socket"]
            coordinator = self.await_daemon(0)["coordinator"] if seat["spans"] else ""
            return self.join(seat, path, coordinator)


def _choose_address(own: str | None, landmark: str | None) -> str:
    chosen = own if _address.is_reachable(own) or not landmark else _address.leading_to(landmark)
    if not chosen:
        message = "cannot tell which address this job uses; set GLOO_SOCKET_IFNAME"
        raise SyncBNError(message, "NETWORK")
    return chosen


def meet(bulletin: Bulletin, store: Any, *, by_node: bool, timeout: float, purpose: str) -> Group:
    card = _write_card(store, timeout)
    plan = bulletin.agree(card, lambda cards: _plan(cards, by_node), purpose)
    service, private = plan["service"], plan["private"]
    try:
        if "problem" in service:
            raise SyncBNError(*service["problem"])
        attempt = _Attempt(bulletin, "service", timeout)
        return attempt.run(lambda: attempt.join(service, service["socket"], service["coordinator"]))
    except SyncBNError:
        if not private:
            raise
    fallback = _Attempt(bulletin, "private", timeout)
    return fallback.run(lambda: fallback.join_privately(private, card["private"]["address"]))
