"""A group, for a person to read."""

from __future__ import annotations

import itertools
import json
import subprocess
from typing import Sequence

import torch.distributed as dist

from .daemons import CONTROL
from .group import Group
from .scope import Scope


def count_layers(number: int) -> str:
    return "1 layer is" if number == 1 else f"{number} layers are"


def _list_ranks(ranks: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)


def _describe_path(group: Group) -> str:
    kind = "a private daemon" if group.socket.startswith("@") else "the daemon"
    path = f"through {kind} at {group.socket}, over shared memory"
    if not group.spans_nodes:
        return path
    command = [CONTROL, "status", "--json", "--socket", group.socket]
    report = subprocess.run(command, capture_output=True, check=False)
    transport = json.loads(report.stdout)["cluster"]["transport"] if not report.returncode else "?"
    return f"{path}, and {transport.upper()} between nodes"


def describe_group(layers: int, scope: Scope, group: Group | None) -> str:
    ranks = _list_ranks(scope.ranks or range(dist.get_world_size()))
    whom = f"the ranks of each node, among {ranks}" if scope.by_node else f"ranks {ranks}"
    path = _describe_path(group) if group else "through a daemon that the first step will choose"
    return f"{count_layers(layers)} synchronized over {whom}, {path}."
