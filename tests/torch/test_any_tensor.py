"""Whatever a layer meets, it is right or refuses, and it refuses only what is listed here or what
plain batch norm refuses too."""

import contextlib
import itertools
import random
import traceback
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from oracle import assert_near, total
from ranks import DEVICE, on_ranks, settle
from sorts import CHANGES, MODES, TENSORS, mesh_on, values_of
from syncbn_torch._native import extension

COUNTS = [2, 3]
PARAMETERS, BUFFERS = ("weight", "bias"), ("running_mean", "running_var", "num_batches_tracked")
ROLES = ("x", "z", *PARAMETERS, *BUFFERS, "gradient", "saved")
WAYS = ("converted", "converted from PyTorch's", "own forward", "installed")


class Case(NamedTuple):
    sorts: dict
    way: str = "converted"
    mode: str = "grad"
    before: tuple = ()
    after: tuple = ()
    odd_ranks: tuple = (0, 1)
    reverts: bool = False


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x)


def changed(layer, changes):
    for name in changes:
        layer = CHANGES[name](layer) or layer
    return layer


def make_layer(case, *, ours):
    kind = {"converted": nn.BatchNorm1d, "own forward": OwnForward}.get(case.way, nn.SyncBatchNorm)
    layer = (kind if ours else nn.BatchNorm1d)(4).double()
    layer.weight.data, layer.bias.data = torch.tensor(
        [[1.5, -1, 0.5, 2], [1, 0, -2, 0.25]]
    ).double()
    layer = changed(layer, case.before)
    if ours and case.way != "installed":
        syncbn_torch.convert_sync_batchnorm(layer)
    return changed(layer, case.after)


def prepare(case, role, tensor, *, is_odd):
    sort = case.sorts.get(role)
    if sort in ("expanded", "zero"):
        tensor = torch.full_like(tensor, sort == "expanded")
    return TENSORS[sort](tensor) if sort and is_odd else tensor


def give_tensors(case, layer, *, is_odd):
    for role in (*PARAMETERS, *BUFFERS):
        place = layer._parameters if role in PARAMETERS else layer._buffers
        old = place.get(role)
        if old is not None and role in case.sorts:
            new = prepare(case, role, old.detach().clone(), is_odd=is_odd)
            place[role] = new.requires_grad_() if old.requires_grad else new


def step(case, layer, data, *, ours, is_odd):
    """Returns a function, since up to here the layer has no part in what may fail."""
    give_tensors(case, layer, is_odd=is_odd)
    x, z, gradient = (
        prepare(case, role, tensor.clone(), is_odd=is_odd)
        for role, tensor in zip(("x", "z", "gradient"), data)
    )
    leaves = {"x": x.requires_grad_(), "z": z.requires_grad_()}
    fuses = ours and "z" in case.sorts and case.way.startswith("converted") and not case.reverts
    hooks = contextlib.nullcontext()
    if is_odd and "saved" in case.sorts:
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, TENSORS[case.sorts["saved"]])

    def forward(x, z):
        return layer(x, z) if fuses else layer(x) + z

    def run():
        with MODES[case.mode](), hooks:
            in_parts = case.mode == "checkpoint"
            y = checkpoint(forward, x, z, use_reentrant=False) if in_parts else forward(x, z)
            results = {"y": y}
            if torch.is_grad_enabled():
                leaves.update((n, p) for n, p in layer.named_parameters() if p.requires_grad)
                again = case.mode == "create_graph"
                grads = torch.autograd.grad(y, [*leaves.values()], gradient, create_graph=again)
                results.update(zip(leaves, grads))
        settle()
        results.update((n, getattr(layer, n)) for n in BUFFERS if getattr(layer, n) is not None)
        return {name: values_of(each).detach().double() for name, each in results.items()}

    return run


def attempt(call):
    try:
        return call()
    except Exception as error:  # noqa: BLE001
        # An older checkpoint() keeps its hooks in force as long as its frame lives.
        traceback.clear_frames(error.__traceback__)
        return error


def may_be_refused(case):
    return (
        {"DTensor", "sparse", "mkldnn", "nested"} & set(case.sorts.values())
        or {"expanded", "zero"} & set(map(case.sorts.get, BUFFERS))
        or "momentum -1" in case.before + case.after
    )


def meet():
    """Fails if the other rank has."""
    syncbn_torch.SyncBatchNorm(1)(torch.ones(1, 1))
    settle()


def check(case, rank):
    """Returns what became of it."""
    joined = [torch.randint(-16, 17, (sum(COUNTS), 4, 2)).double() / 4 for _ in range(3)]
    is_odd = rank in case.odd_ranks
    own = joined if case.reverts else [each.split(COUNTS)[rank] for each in joined]

    def plain(data, *, is_odd):
        return step(case, make_layer(case, ours=False), data, ours=False, is_odd=is_odd)

    def on_the_host(*, is_odd):
        with torch.device("cpu"):
            return plain([each.cpu() for each in joined], is_odd=is_odd)()

    wanted = attempt(lambda: on_the_host(is_odd=False))
    if isinstance(wanted, Exception) or not callable(attempt(lambda: plain(joined, is_odd=True))):
        return "impossible"
    # A reverted layer runs PyTorch's kernels, and those for a GPU refuse more.
    unconverted = plain(joined, is_odd=True) if case.reverts else lambda: on_the_host(is_odd=True)
    plain_refuses = isinstance(attempt(unconverted), Exception)
    layer = make_layer(case, ours=True)
    if case.reverts:
        syncbn_torch.revert_sync_batchnorm(layer)
    run = step(case, layer, own, ours=True, is_odd=is_odd)
    got = attempt(lambda: (run(), meet())[0])
    if isinstance(got, Exception):
        syncbn_torch.reset()
        if not (
            plain_refuses or (may_be_refused(case) and isinstance(got, syncbn_torch.SyncBNError))
        ):
            raise got
        return "refused"
    narrow = {"bfloat16": 3e-2, "float32": 1e-5, "mkldnn": 1e-5}
    tolerance = max(narrow.get(sort, 1e-11) for sort in (None, *case.sorts.values()))
    if not case.reverts:
        got.update((n, total(got[n])) for n in sorted(got.keys() - {"x", "y", "z", *BUFFERS}))
        wanted.update((n, wanted[n].split(COUNTS)[rank]) for n in wanted.keys() & {"x", "y", "z"})
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_near(got[name].cpu(), wanted[name], tolerance, name)
    return "right"


def check_all(cases, rank):
    warnings.simplefilter("ignore")
    syncbn_torch.install()
    mesh_on("cpu")
    mesh_on(DEVICE)
    meet()
    outcomes, failures = [], []
    for case in cases:
        outcome = attempt(lambda case=case: check(case, rank))
        if isinstance(outcome, Exception):
            failures.append(f"{case}: {outcome!r:.300}")
        outcomes.append(outcome)
        dist.monitored_barrier()
    assert not failures, "\n".join(failures)
    assert outcomes.count("right") > len(outcomes) / 2


def is_sensible(role, sort):
    return role != "saved" or sort not in ("expanded", "zero")


@pytest.mark.parametrize("odd_ranks", [(0, 1), (1,)], ids=["everywhere", "on one rank"])
@on_ranks(2)
def test_each_sort_of_tensor_in_each_role(rank, odd_ranks):
    if rank == 0:
        # It reads its tensors as under a PyTorch without DLPack's C interface.
        extension.bind(dlpack=None)
    pairs = [pair for pair in itertools.product(ROLES, TENSORS) if is_sensible(*pair)]
    check_all([Case({role: sort}, odd_ranks=odd_ranks) for role, sort in pairs], rank)


@on_ranks(2)
def test_each_change_to_a_layer_and_each_mode(rank):
    cases = [Case({}, way, mode) for way in WAYS for mode in MODES]
    for change in CHANGES:
        cases += [Case({}, way, before=(change,)) for way in WAYS]
        cases += [Case({}, way, after=(change,)) for way in WAYS]
        cases += [Case({}, before=("parametrized",), after=(change,))]
        cases += [Case({}, way, after=(change,), reverts=True) for way in WAYS[::2]]
    check_all(cases, rank)


@on_ranks(2)
def test_random_mixtures(rank):
    draws = random.Random(2)

    def draw():
        roles = draws.sample(ROLES, draws.randint(0, 2))
        sorts = {role: draws.choice(list(TENSORS)) for role in roles}
        before, after = (tuple(draws.sample(list(CHANGES), draws.randint(0, 2))) for _ in range(2))
        return Case(
            {role: sort for role, sort in sorts.items() if is_sensible(role, sort)},
            *(draws.choice(WAYS), draws.choice(list(MODES)), before, after),
            draws.choice([(0, 1), (0,), (1,)]),
        )

    check_all([draw() for _ in range(400)], rank)
