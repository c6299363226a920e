"""The order in which a model runs its layers, as its ranks learn it together.

Layers are numbered as the model lists them, which need not be the order of their calls. So until
the order is known, the ranks say before each call which layer they have come to, and the earliest
runs. All ranks see the same answers, and so learn the same.
"""

from __future__ import annotations

import heapq
from typing import Iterable

START = -1


class LayerOrder:
    def __init__(self, count: int) -> None:
        # The best guess so far. Where nothing has been seen, it is the model's list.
        self.sequence = list(range(count))
        # Whether each layer has been seen right after the one before it, and none twice.
        self.is_known = False
        self._places = list(range(count))
        self._pairs: set[tuple[int, int]] = set()
        self._has_repeats = False

    def earliest(self, layers: Iterable[int]) -> int:
        return min(layers, key=self._places.__getitem__)

    def learn(self, pairs: set[tuple[int, int]], has_repeats: bool) -> None:
        """Some rank has run each pair's second layer right after the first, or after START."""
        self._has_repeats |= has_repeats
        if pairs <= self._pairs:
            return
        self._pairs |= pairs
        sequence = self._sort()
        if len(sequence) < len(self.sequence):
            return
        self.sequence = sequence
        for place, layer in enumerate(sequence):
            self._places[layer] = place
        is_forced = self._pairs.issuperset(zip([START, *sequence], sequence))
        self.is_known = is_forced and not self._has_repeats

    def _sort(self) -> list[int]:
        """Topologically. Layers are missing if the pairs contradict each other."""
        later: list[list[int]] = [[] for _ in self.sequence]
        waits_for = [0] * len(later)
        for first, second in self._pairs:
            if first != START:
                later[first].append(second)
                waits_for[second] += 1
        ready, sequence = [layer for layer, count in enumerate(waits_for) if not count], []
        while ready:
            sequence.append(heapq.heappop(ready))
            for layer in later[sequence[-1]]:
                waits_for[layer] -= 1
                if not waits_for[layer]:
                    heapq.heappush(ready, layer)
        return sequence
