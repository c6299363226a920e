"""A sum over the ranks."""

from __future__ import annotations

import ctypes

from torch import Tensor

from syncbn_torch._errors import Unfit
from syncbn_torch._links.link import Link
from syncbn_torch._links.names import Name
from syncbn_torch._native import extension
from syncbn_torch._native.library import MAX_CHANNELS, SUMS, TOTALS, library


def add_up(link: Link, name: Name, values: Tensor) -> Tensor:
    """Of a float64 vector, by way of the host."""
    group = link.connect()
    total = values.detach().to("cpu", copy=True).contiguous()
    try:
        parts = [(part.numel(), extension.address_of(part)) for part in total.split(MAX_CHANNELS)]
    except Unfit as error:
        raise link.refusal(error) from None
    for length, address in parts:
        totals = ctypes.create_string_buffer(TOTALS.pack(0, address, 0))
        group.call(library.syncbn_sum, name.encoded, SUMS.pack(length, 0, address, 0), totals)
    return total.to(values.device)
