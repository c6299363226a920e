"""What became of a layer's last training call, if the layer may be fused."""

from __future__ import annotations

FIRST_STEP = "a model that was installed, copied or loaded is fused from its second step"


class Outcome:
    __slots__ = ("activation", "adds", "expected", "is_prepared", "is_recomputed", "reason")

    def __init__(self) -> None:
        # Whether the modules above the layer run their forward through fusion.
        self.is_prepared = False
        # The activation's code, which is None before the first call.
        self.activation: int | None = None
        self.adds = False
        # Whether something that would have kept its output makes it again.
        self.is_recomputed = False
        # Why it had neither, and the same for the call that fusion is about to make.
        self.reason = self.expected = ""

    @property
    def is_fused(self) -> bool:
        return self.adds or bool(self.activation)
