"""Which group and daemon each rank joins. Rank 0 works it out from all ranks' offers. No I/O."""

from __future__ import annotations

import secrets
from collections import defaultdict
from typing import Any

from .addresses import is_reachable


def _place(offers: list[Any], kind: str, by_host: bool) -> list[dict[str, Any]]:
    """Each rank's place in its group, with the first rank of that group and of its daemon."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        groups[offer["boot_id"] if by_host else ""].append(rank)
    places: list[Any] = [None] * len(offers)
    for ranks in groups.values():
        firsts = {offers[rank][kind]["daemon"]: rank for rank in reversed(ranks)}
        for index, rank in enumerate(ranks):
            places[rank] = {
                "rank": index,
                "size": len(ranks),
                "leader": ranks[0],
                "local_leader": firsts[offers[rank][kind]["daemon"]],
                "spans_daemons": len(firsts) > 1,
            }
    return places


def _find_obstacle(offers: list[Any], places: list[Any]) -> tuple[int, str, str] | None:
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


def _plan_services(offers: list[Any], by_host: bool) -> list[dict[str, Any]]:
    errors = ((rank, *offer["error"]) for rank, offer in enumerate(offers) if "error" in offer)
    obstacle = next(errors, None)
    places = [] if obstacle else _place(offers, "service", by_host)
    obstacle = obstacle or _find_obstacle(offers, places)
    if not obstacle:
        return places
    rank, problem, code = obstacle
    return [{"error": [f"for rank {rank} on {offers[rank]['host']}: {problem}", code]}] * len(
        offers
    )


def make_plans(offers: list[Any], by_host: bool) -> list[Any]:
    """Each has a place with the services, or why there is none, and one with private daemons."""
    addresses = (offer["private"]["address"] for offer in offers)
    common = {
        "key": secrets.token_hex(32),
        "reachable": next(filter(is_reachable, addresses), None),
        "needs_service": any(offer["needs_service"] for offer in offers),
        "has_service": any(offer["has_service"] for offer in offers),
    }
    return [
        {**common, "service": service, "private": private}
        for service, private in zip(
            _plan_services(offers, by_host), _place(offers, "private", by_host)
        )
    ]
