"""Which group and daemon each rank joins. Rank 0 works it out from all ranks' offers. No I/O."""

from __future__ import annotations

import secrets
from collections import defaultdict
from typing import Literal, TypedDict

from .addresses import is_reachable

Kind = Literal["service", "private"]


class Daemon(TypedDict, total=False):
    daemon: str  # the same for all ranks that share it
    socket: str
    coordinator: str
    address: str | None  # where a private one would listen
    error: list[str]  # a SyncBNError's text and code, in place of the rest


class Offer(TypedDict):
    host: str
    boot_id: str
    needs_service: bool
    has_service: bool
    service: Daemon
    private: Daemon


class Place(TypedDict, total=False):
    rank: int
    size: int
    leader: int  # the first rank of its group
    local_leader: int  # that of its daemon
    spans_daemons: bool
    error: list[str]


class Plan(TypedDict):
    key: str
    reachable: str | None
    needs_service: bool
    has_service: bool
    service: Place
    private: Place


def _place(offers: list[Offer], kind: Kind, by_host: bool) -> list[Place]:
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        groups[offer["boot_id"] if by_host else ""].append(rank)
    places = [Place() for _ in offers]
    for ranks in groups.values():
        firsts = {offers[rank][kind]["daemon"]: rank for rank in reversed(ranks)}
        for index, rank in enumerate(ranks):
            places[rank] = Place(rank=index, size=len(ranks), leader=ranks[0])
            places[rank]["local_leader"] = firsts[offers[rank][kind]["daemon"]]
            places[rank]["spans_daemons"] = len(firsts) > 1
    return places


def _find_obstacle(offers: list[Offer], places: list[Place]) -> tuple[int, str, str] | None:
    """Why services that all answer cannot serve the job."""
    advertisers: dict[str, int] = {}
    for rank, (offer, place) in enumerate(zip(offers, places)):
        if not place["spans_daemons"]:
            continue
        service = offer["service"]
        daemon, address = f"the daemon at {service['socket']}", service["coordinator"]
        if not address:
            return rank, f"the job spans nodes, and {daemon} has no [cluster]", "NETWORK"
        other = advertisers.setdefault(address, rank)
        if offers[other]["service"]["daemon"] != service["daemon"]:
            problem = (
                f"{daemon} advertises {address}, and so does that of rank {other}; set advertise "
                "in [cluster] to each node's own address"
            )
            return rank, problem, "NETWORK"
    return None


def _plan_services(offers: list[Offer], by_host: bool) -> list[Place]:
    errors = ((rank, offer["service"].get("error")) for rank, offer in enumerate(offers))
    obstacle = next(((rank, error[0], error[1]) for rank, error in errors if error), None)
    places = [] if obstacle else _place(offers, "service", by_host)
    obstacle = obstacle or _find_obstacle(offers, places)
    if not obstacle:
        return places
    rank, problem, code = obstacle
    text = f"for rank {rank} on {offers[rank]['host']}: {problem}"
    return [Place(error=[text, code])] * len(offers)


def make_plans(offers: list[Offer], by_host: bool) -> list[Plan]:
    """Each has a place with the services, or why there is none, and one with private daemons."""
    key, addresses = secrets.token_hex(32), (offer["private"]["address"] for offer in offers)
    reachable = next(filter(is_reachable, addresses), None)
    needs = any(offer["needs_service"] for offer in offers)
    has = any(offer["has_service"] for offer in offers)
    places = zip(_plan_services(offers, by_host), _place(offers, "private", by_host))
    return [
        Plan(
            key=key,
            reachable=reachable,
            needs_service=needs,
            has_service=has,
            service=service,
            private=private,
        )
        for service, private in places
    ]
