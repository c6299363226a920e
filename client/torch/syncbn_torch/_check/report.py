"""What a check has found, for a person and as JSON."""

from __future__ import annotations

import json
import math
import os
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from .cost import KEEPING, LOCAL, OURS

_MOST_LISTED = 4
# Of a step. Less than this is within the noise of a few steps.
_NOTABLE_WAIT = 0.05


@dataclass
class Error:
    """The largest of one result of a layer, as a share of that result's scale."""

    result: str
    rank: int
    error: float
    tolerance: float


@dataclass
class LayerReport:
    name: str
    errors: list[Error]
    # The root mean square by which a rank's own statistics would move the normalized values.
    distance: float
    farthest_rank: int

    @property
    def worst(self) -> Error:
        return max(self.errors, key=lambda each: each.error / each.tolerance)

    @property
    def ok(self) -> bool:
        return self.worst.error <= self.worst.tolerance


@dataclass
class Cost:
    """Of the rank that needs most."""

    seconds: float
    peak_bytes: int


def _list_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"


@dataclass(repr=False)
class Report:
    """`ok` says that every layer is right, and that no two ranks of a group have the same input."""

    layers: list[LayerReport]  # from the one whose statistics differ most
    costs: dict[str, Cost]
    seconds_waited: list[float]  # by each rank, in a forward pass
    first_layer: str
    identical_ranks: list[list[int]]

    @property
    def ok(self) -> bool:
        return all(layer.ok for layer in self.layers) and not self.identical_ranks

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        """An error that is not finite is null."""
        fields = asdict(self)
        for error in (each for layer in fields["layers"] for each in layer["errors"]):
            error["error"] = error["error"] if math.isfinite(error["error"]) else None
        return json.dumps({"ok": self.ok, **fields}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(f"{self.to_json()}\n")

    def _is_it_right(self) -> list[str]:
        def describe(layer: LayerReport) -> str:
            worst = layer.worst
            return (
                f'  The {worst.result} of "{layer.name}" on rank {worst.rank} is off by '
                f"{worst.error:.1e} of its scale; rounding allows {worst.tolerance:.1e}."
            )

        layers = sorted(self.layers, key=lambda each: -each.worst.error / each.worst.tolerance)
        wrong = [layer for layer in layers if not layer.ok]
        answer = (
            f"No. Of {len(layers)} layers, {len(wrong)} disagreed"
            if wrong
            else f"Yes. All {len(layers)} layers agreed"
        )
        heading = f"Is it right? {answer} with a float64 reference. The worst:"
        return [heading, *map(describe, wrong[:_MOST_LISTED] or layers[:1])]

    def _what_does_it_cost(self) -> list[str]:
        base, waits = self.costs[LOCAL], self.seconds_waited
        lines = ["What does it cost? A step's time and peak memory, beside local statistics:"]
        for side, cost in self.costs.items():
            time = f"{cost.seconds * 1e3:9.1f} ms {cost.seconds / base.seconds:5.2f}"
            share = cost.peak_bytes / max(base.peak_bytes, 1)
            lines.append(f"  {side:26}{time}{cost.peak_bytes / 2**20:12.1f} MiB {share:5.2f}")
        if KEEPING in self.costs:
            saving = 1 - self.costs[OURS].peak_bytes / max(self.costs[KEEPING].peak_bytes, 1)
            lines.append(f"  Recomputing saves {round(100 * saving)}% of the peak.")
        excess = statistics.median_high(waits) - min(waits)
        if excess < _NOTABLE_WAIT * self.costs[OURS].seconds:
            return [*lines, f"  No rank holds the others up by {_NOTABLE_WAIT:.0%} of a step."]
        last = waits.index(min(waits))
        return [*lines, f"  The others wait {excess * 1e3:.1f} ms a forward pass for rank {last}."]

    def _does_it_matter(self) -> list[str]:
        median = statistics.median(layer.distance for layer in self.layers)
        return [
            "Does it matter? With a rank's own statistics, the normalized values would move by",
            f"{median:.2f} standard deviations in the median layer, and most in these:",
            *(
                f'  {layer.distance:5.2f}  "{layer.name}" on rank {layer.farthest_rank}'
                for layer in self.layers[:_MOST_LISTED]
            ),
            "  That is how much synchronizing changes this step. Only training shows what it does",
            "  to accuracy.",
        ]

    def _is_the_data_right(self) -> list[str]:
        if not self.identical_ranks:
            return [f'Is the data right? No two ranks give "{self.first_layer}" the same input.']
        who = "; ".join(map(_list_ranks, self.identical_ranks[:_MOST_LISTED]))
        return [
            f'Is the data right? No. These give "{self.first_layer}" identical inputs: {who}.',
            "  Look for a missing DistributedSampler, or for one seed on all ranks.",
        ]

    def __repr__(self) -> str:
        verdict = (
            f"syncbn check on {len(self.seconds_waited)} ranks: {'ok' if self.ok else 'FAILED'}"
        )
        parts = (
            self._is_it_right,
            self._what_does_it_cost,
            self._does_it_matter,
            self._is_the_data_right,
        )
        return "\n\n".join([verdict, *("\n".join(part()) for part in parts)])
