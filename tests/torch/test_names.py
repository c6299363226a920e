"""A layer's name depends on nothing that one rank alone does, and finding it holds no memory."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

import syncbn_torch
from oracle import batches, compare_step, small_network
from ranks import failure_of, on_ranks
from syncbn_torch import convert_sync_batchnorm, revert_sync_batchnorm

WAYS = "converted", "installed", "built"


def make_twins(way):
    plain = small_network()
    model = copy.deepcopy(plain)
    if way == "installed":
        syncbn_torch.install()
        return nn.SyncBatchNorm.convert_sync_batchnorm(model), plain
    if way == "built":
        model[1], model[4] = (syncbn_torch.SyncBatchNorm(4).double() for _ in range(2))
        return model, plain
    return convert_sync_batchnorm(model), plain


def step(model, plain):
    compare_step(model, plain, batches([2, 3], 3, 2, 2))


def save_reverted(model):
    torch.save(revert_sync_batchnorm(model), io.BytesIO())
    convert_sync_batchnorm(model)


def change_the_group_and_back(model):
    for group in ("node", dist.group.WORLD):
        model[1].process_group = group


DEEDS = {
    "converts again": lambda model: convert_sync_batchnorm(model, fuse=False),
    "converts a part": lambda model: convert_sync_batchnorm(model[3:]),
    "converts a wrapper": lambda model: convert_sync_batchnorm(nn.ModuleDict({"a": model})),
    "saves it reverted": save_reverted,
    "changes the group and back": change_the_group_and_back,
    "installs anew": lambda _: (syncbn_torch.uninstall(), syncbn_torch.install()),
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_a_layer_keeps_its_name_whatever_one_rank_does_after_a_step(rank, way):
    for name, deed in DEEDS.items():
        model, plain = make_twins(way)
        step(model, plain)
        if rank == 0 and not (way == "installed" and "group" in name):
            deed(model)
        step(model, plain)


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_one_rank_may_hold_the_model_in_further_modules(rank, way):
    for holder in range(2):
        model, plain = make_twins(way)
        others = (
            [nn.ModuleDict({"online": model, "ema": copy.deepcopy(model)}), model[:2]]
            if rank == holder
            else []
        )
        step(model, plain)
        del others


@pytest.mark.parametrize("is_joinable", [True, False])
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_names_agree_after_a_rank_has_sat_out_a_whole_model(rank, way, is_joinable):
    (first, _), (other, _) = make_twins(way), make_twins(way)
    with Join([syncbn_torch.joinable(first if is_joinable else other)]):
        if rank:
            first(torch.ones(2, 3, 2, 2).double())
    step(*make_twins(way))
    y = first(torch.ones(2, 3, 2, 2).double() * rank)
    assert y.isfinite().all()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList()
        for _ in range(2):
            self.stages.insert(0, nn.Sequential(nn.SyncBatchNorm(2)))


@pytest.mark.parametrize("origin", ["made", "made earlier", "copied", "loaded"])
@on_ranks(2)
def test_an_installed_layer_is_named_by_its_path_however_its_model_came_about(rank, origin):
    model, _half_built = Branches(), nn.Module.__new__(nn.Module)
    syncbn_torch.install()
    if origin != "made earlier":
        copiers = {"copied": copy.deepcopy, "loaded": lambda m: pickle.loads(pickle.dumps(m))}
        model = copiers.get(origin, lambda m: m)(Branches())
    layer = model.stages[rank][0]
    failure_of(lambda: layer(torch.randn(3, 2)), "MISMATCH", '"stages.0.0"', '"stages.1.0"')


@on_ranks(2)
def test_naming_visits_a_model_once_and_notices_a_layer_that_has_moved(rank):
    class Counts(nn.Identity):
        def named_modules(self, *args, **kwargs):
            visits.append(self)
            return super().named_modules(*args, **kwargs)

    syncbn_torch.install()
    visits, model = [], nn.ModuleList([Counts(), *(nn.SyncBatchNorm(2) for _ in range(22))])
    spare, x = nn.Identity(), torch.randn(3, 2)
    model[1](x), visits.clear()
    for number in range(2, 21):
        model[number](x)
    assert not visits
    model.insert(0, spare)
    failure_of(lambda: model[22 + rank](x), "MISMATCH", '"22"', '"23"')


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_a_calling_methods_variables_are_freed_when_it_deletes_them(rank, way):
    class Trainer:
        def fit(self):
            model, checkpoint = make_twins(way)[0], torch.zeros(9)
            convert_sync_batchnorm(model, fuse=way == "converted")
            references = [weakref.ref(each) for each in (model, model[1], checkpoint)]
            model(torch.randn(2, 3, 2, 2).double()).sum().backward()
            del model, checkpoint
            return [reference() for reference in references]

    gc.disable()
    assert Trainer().fit() == [None] * 3
