"""Rank 0's line for a new group. If its layers may be fused, the line waits for the backward pass,
by when a step has shown how many are, or else for the end of the process."""

from __future__ import annotations

import logging
import os
import sys
from typing import NamedTuple

import torch.distributed as dist

from syncbn_torch._errors import logger
from syncbn_torch._groups import leaving, report
from syncbn_torch._groups.group import Group
from syncbn_torch._groups.scope import Scope

from .outcome import FIRST_STEP, Outcome

if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class _Line(NamedTuple):
    text: str
    first: Outcome  # of the layer that has formed the group
    outcomes: list[Outcome]
    pid: int


waiting: list[_Line] = []


def _describe_fusion(outcomes: list[Outcome]) -> str:
    if all(each.activation is None for each in outcomes):
        return ""
    fused = sum(each.is_fused for each in outcomes)
    rest = "; syncbn_torch.summary(model) says why the others are not" * (fused < len(outcomes))
    return f" {fused} of them {'is' if fused == 1 else 'are'} fused{rest}."


def _log(line: _Line) -> None:
    text = f"syncbn: {line.text}{_describe_fusion(line.outcomes)}"
    if logger.hasHandlers():
        logger.info("%s", text)
    else:
        print(text, file=sys.stderr)


def log_waiting(*, at_exit: bool = True) -> None:
    if at_exit or waiting[0].first.reason != FIRST_STEP:
        lines, waiting[:] = waiting[:], []
        for line in lines:
            if line.pid == os.getpid():
                _log(line)


def announce(
    scope: Scope, group: Group, first: Outcome, outcomes: list[Outcome], *, fuses: bool
) -> None:
    if dist.get_rank() != 0 or not logger.isEnabledFor(logging.INFO):
        return
    line = _Line(report.describe_group(len(outcomes), scope, group), first, outcomes, os.getpid())
    if fuses:
        waiting.append(line)
        leaving.run_at_exit(log_waiting, line.pid)
    else:
        _log(line)
