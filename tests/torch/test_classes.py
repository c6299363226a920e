"""What frameworks see of a layer's class, and what they do to it."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from oracle import assert_near, batches, compare_step, randomized, small_network, twins
from ranks import alone, failure_of, on_ranks, run
from syncbn_torch import SyncBatchNorm, SyncBNError, convert_sync_batchnorm, revert_sync_batchnorm

TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


class AlsoAnotherNorm(nn.BatchNorm2d):
    def forward(self, x):
        images = self.arrange(x)
        weight = torch.ones(images.shape[1])
        statistics = (weight * 0, weight * 1) if self.tracks else (None, None)
        return super().forward(x) + functional.batch_norm(images, *statistics, training=True).sum()


AS_CHANNELS = {
    "instance norm": lambda x: x.reshape(1, -1, *x.shape[2:]),
    "group norm": lambda x: x.view(1, len(x) * 2, -1),
    "layer norm": lambda x: x.flatten(1)[None],
    "layer norm, transposed": lambda x: x.transpose(0, 1).contiguous(),
}


class Ghost(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.splits = 2
        self.running_mean, self.running_var = torch.zeros(2, 2 * channels).add(1).clone().unbind()

    def forward(self, x):
        parts = x.view(-1, self.splits * x.shape[1], *x.shape[2:])
        return functional.batch_norm(
            parts, self.running_mean, self.running_var, training=True
        ).view_as(x)


@on_ranks(2)
def test_batch_norm_with_the_images_as_channels_is_refused(rank):
    for images, arrange, tracks in itertools.product((1, 2, 4), AS_CHANNELS.values(), (0, 1)):
        layer = convert_sync_batchnorm(AlsoAnotherNorm(4))
        layer.groups, layer.arrange, layer.tracks = images, arrange, tracks
        step = functools.partial(layer, torch.randn(images, 4, 2, 2))
        failure_of(step, "ARGUMENT", "call instance_norm")
        syncbn_torch.reset()


class Flattens(nn.BatchNorm2d):
    copies = False

    def forward(self, x):
        column = x.permute(0, 2, 3, 1).reshape(-1, self.num_features).T[None, ..., None]
        y = super().forward(column.contiguous() if self.copies else column)
        return y[0, ..., 0].T.reshape(len(x), -1)


class Switchable(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, affine=False)
        self.norms, self.choice = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(2)), 0

    def forward(self, x):
        return self.norms[self.choice](x)


class ReturnsEarly(nn.BatchNorm2d):
    instead = None

    def forward(self, x):
        if self.instead:
            return self.instead(self, x)
        return x if x.numel() == 0 else super().forward(x)


@on_ranks(2)
def test_a_subclass_may_reshape_or_choose_among_its_norms(rank):
    layer, plain = twins(randomized(Flattens(3, track_running_stats=False)).double())
    # PyTorch's own gradient on the CPU is wrong for these strides.
    plain.copies = True
    compare_step(layer, plain, batches([1, 3], 3, 2, 2))
    layer, plain = twins(randomized(Switchable(3)).double())
    for layer.choice in (0, 1):
        plain.choice = layer.choice
        compare_step(layer, plain, batches([2, 3], 3, 2, 2))


@pytest.mark.parametrize("fuse", [False, True])
@on_ranks(2)
def test_a_subclass_may_return_early_and_an_empty_rank_then_counts_as_empty(rank, fuse):
    model, plain = twins(nn.Sequential(randomized(ReturnsEarly(3)), nn.ReLU()).double())
    convert_sync_batchnorm(model, fuse=fuse)
    for counts in ([2, 3], [0, 3], [2, 0]):
        compare_step(model, plain, batches(counts, 3, 2, 2))
    model.zero_grad(), plain.zero_grad()
    compare_step(model, plain, batches([2, 3], 3, 2, 2))
    apart = (
        lambda _, x: x,
        lambda _, x: (2 * x.clone()).relu_(),
        lambda m, x: x * m.bias.view(3, 1, 1),
    )
    for model[0].instead in apart:
        plain[0].instead = model[0].instead
        compare_step(model, plain, batches([2, 3], 3, 2, 2))
    mixing = (
        lambda _, x: x.sub_(x.mean(0)),
        lambda _, x: x / x.square().sum(),
        lambda _, x: functional.layer_norm(x, x.shape),
        lambda _, x: torch.as_tensor(x.tolist()).relu(),
    )
    for model[0].instead in mixing:
        with pytest.raises(SyncBNError, match="normalizes without calling batch_norm"):
            model(torch.randn(2, 3, 2, 2).double())


@on_ranks(2)
def test_ghost_batch_norm_is_synchronized(rank):
    layer, plain = twins(Ghost(3).double())
    for counts in ([2, 2], [4, 2], [4, 6]):
        compare_step(layer, plain, batches(counts, 3, 2, 2))


class WithOurNames(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.channel_last, self.fuse_relu, self._link = True, "no", 7

    def forward(self, x):
        assert (self.fuse_relu, self._link) == ("no", 7)
        return super().forward(x.mT).mT if self.channel_last else None


@on_ranks(2)
def test_a_subclass_keeps_attributes_that_are_named_like_ours(rank):
    layer, plain = twins(randomized(WithOurNames(3)).double())
    layer = pickle.loads(pickle.dumps(layer))
    compare_step(layer, plain, batches([2, 3], 4, 3))
    assert type(revert_sync_batchnorm(layer)) is WithOurNames
    assert vars(layer).keys() == vars(plain).keys()


class Registered(nn.SyncBatchNorm):
    """As mmcv's."""


@on_ranks(2)
def test_a_layer_keeps_every_class_and_trains_under_ddp(rank):
    for kind in (nn.BatchNorm2d, nn.SyncBatchNorm, Registered, SyncBatchNorm):
        layer = convert_sync_batchnorm(kind(3).double())
        assert all(isinstance(layer, each) for each in (*kind.__mro__, SyncBatchNorm))
        plain, parallel = nn.BatchNorm2d(3).double(), DistributedDataParallel(layer)
        with parallel.no_sync():
            compare_step(layer, plain, batches([2, 3], 3, 2, 2), call=parallel)
    assert isinstance(SyncBatchNorm(3), nn.SyncBatchNorm)


@on_ranks(2)
def test_our_layers_outlast_pytorchs_converter(rank):
    fused = SyncBatchNorm(3, fuse_relu=True)
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(fused))).double()
    layers, plain = list(model.modules()), revert_sync_batchnorm(copy.deepcopy(model))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert list(model.modules()) == layers
    y, _ = compare_step(model, plain, batches([2, 3], 3, 2, 2))
    assert y.min() == 0
    model[0] = other = nn.SyncBatchNorm(3)
    assert model[0] is other


@alone
def test_pytorchs_layer_reverts_to_its_own_class():
    layer = revert_sync_batchnorm(convert_sync_batchnorm(nn.SyncBatchNorm(3)))
    assert type(layer) is nn.SyncBatchNorm
    assert vars(layer).keys() == vars(nn.SyncBatchNorm(3)).keys()
    assert b"syncbn" not in pickle.dumps(layer)


@on_ranks(2)
def test_process_group_reads_as_it_was_passed(rank):
    group = dist.new_group([0])
    for layer in (SyncBatchNorm(3, process_group=group), nn.SyncBatchNorm(3, process_group=group)):
        assert convert_sync_batchnorm(layer).process_group == group
    assert syncbn_torch.revert_sync_batchnorm(layer).process_group == group


class JoinsPositions(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(2)).view_as(x)


class Shifted(nn.BatchNorm2d):
    """TorchScript can compile it."""

    def forward(self, x):
        running = self.running_mean, self.running_var
        return functional.batch_norm(x, running[0], running[1], None, None, self.training) + 1


@on_ranks(2)
def test_the_inherited_forward_is_always_the_layer_itself(rank):
    layer, plain = twins(JoinsPositions(3, track_running_stats=False).double())
    compare_step(layer, plain, batches([1, 2], 3, 2, 2))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler knows no function modes")
@on_ranks(2)
def test_a_layer_that_calls_the_inherited_forward_compiles_whole(rank):
    layer, plain = twins(JoinsPositions(3).double())
    call = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compare_step(layer, plain, batches([2, 3], 3, 2, 2), call=call)


@alone
def test_conversion_changes_no_class():
    kinds = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, Registered, Ghost]
    model = convert_sync_batchnorm(nn.Sequential(*(kind(3) for kind in kinds)))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(map(type, each)) == kinds
        assert all(isinstance(layer, SyncBatchNorm) for layer in each)
    assert not any(isinstance(kind(3), SyncBatchNorm) for kind in kinds)


@on_ranks(2)
def test_layers_without_a_link_stay_as_they_were(rank):
    x = torch.randn(2, 3, 2, 2) + rank
    wanted = [kind(3)(x) for kind in (nn.BatchNorm2d, Shifted)]
    converted = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3), Shifted(3)))
    for kind, y in zip((nn.BatchNorm2d, Shifted), wanted):
        with syncbn_torch.masked(torch.zeros(1, 1, 1, dtype=torch.bool)):
            assert torch.equal(kind(3)(x), y)
        assert torch.equal(torch.jit.script(kind(3))(x), y)
        assert not hasattr(kind(3), "process_group")
        with pytest.raises(TypeError):
            kind(3)(x, x)
    with pytest.raises(syncbn_torch.SyncBNError, match="call revert_sync_batchnorm first"):
        torch.jit.script(converted)
    assert syncbn_torch.daemon_socket() is None


@pytest.mark.parametrize("is_first", [True, False])
@on_ranks(2)
def test_a_graph_of_the_plain_model_is_not_taken_for_the_converted_one(rank, is_first):
    if not is_first:
        convert_sync_batchnorm(nn.BatchNorm1d(1))
    model = small_network()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(batches([2, 3], 3, 2, 2)[rank].requires_grad_())
    model.load_state_dict(small_network().state_dict())
    twin, plain = twins(copy.deepcopy(model))
    call = torch.compile(twin, backend="aot_eager")
    compare_step(twin, copy.deepcopy(plain), batches([2, 3], 3, 2, 2), call=call)
    compare_step(convert_sync_batchnorm(model), plain, batches([2, 3], 3, 2, 2), call=compiled)


@alone
def test_an_assignment_takes_effect_unless_it_is_an_exact_copy():
    def sharing(old, kind=nn.SyncBatchNorm, names=TENSORS, **settings):
        new = kind(3, **settings)
        for name in names:
            setattr(new, name, getattr(old, name))
        return new

    def hooked(layer):
        layer.register_forward_hook(lambda *_: None)
        return layer

    class WithActivation(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    for make in (
        lambda old: sharing(old, names=TENSORS[:2], track_running_stats=False),
        lambda old: sharing(old, names=TENSORS[2:]),
        lambda old: sharing(old, eps=0.5),
        lambda old: sharing(old, momentum=None),
        lambda old: sharing(old, WithActivation),
        lambda old: sharing(old, nn.BatchNorm2d),
        lambda old: sharing(old, SyncBatchNorm),
        lambda old: sharing(old).eval(),
        lambda old: hooked(sharing(old)),
    ):
        model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3)))
        model[0] = new = make(model[0])
        assert model[0] is new
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3)))
    old = model[0]
    model[0] = sharing(old)
    assert model[0] is old


class TraceThrough(torch.fx.Tracer):
    def is_leaf_module(self, *_):
        return False


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, SyncBatchNorm, JoinsPositions])
@on_ranks(2)
def test_a_traced_layer_is_a_leaf_and_runs_its_hook_once(rank, kind):
    for tracer, operation in ((torch.fx.Tracer(), "call_module"), (TraceThrough(), "call_method")):
        model = convert_sync_batchnorm(nn.Sequential(kind(3)).double())
        plain = nn.Sequential(nn.BatchNorm2d(3)).double()
        for each in (model, plain):
            each[0].register_forward_hook(lambda _layer, _inputs, y: y * 2)
        graph = torch.fx.GraphModule(model, tracer.trace(model))
        assert operation in [node.op for node in graph.graph.nodes]
        compare_step(model, plain, batches([2, 3], 3, 2, 2), call=graph)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("way", ["installed", "converted"])
def test_a_functional_copy_by_higher_trains(size, way):
    higher = pytest.importorskip("higher")

    def main(rank):
        plain = small_network()
        if way == "installed":
            syncbn_torch.install()
        convert = (
            convert_sync_batchnorm
            if way == "converted"
            else nn.SyncBatchNorm.convert_sync_batchnorm
        )
        functional_copy = higher.monkeypatch(convert(copy.deepcopy(plain)))
        inputs = batches([2, 3][:size], 3, 2, 2)
        for training in (True, False):
            wanted = plain.train(training)(torch.cat(inputs)).split([2, 3][:size])[rank]
            assert_near(functional_copy.train(training)(inputs[rank]), wanted, 1e-11)

    run(size, main)


@on_ranks(2)
def test_a_forward_that_a_tool_puts_over_ours_is_synchronized_too(rank):
    plain_forward = nn.BatchNorm2d.forward
    convert_sync_batchnorm(nn.BatchNorm2d(3))
    nn.BatchNorm2d.__base__.forward = lambda layer, x: plain_forward(layer, x)  # noqa: PLW0108
    compare_step(*twins(small_network()), batches([2, 3], 3, 2, 2))


@alone
def test_a_reverted_subclass_works_after_uninstall():
    class WithActivation(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x).relu()

    syncbn_torch.install()
    layer = revert_sync_batchnorm(convert_sync_batchnorm(WithActivation(3)))
    syncbn_torch.uninstall()
    assert layer.eval()(-torch.ones(2, 3)).tolist() == [[0] * 3] * 2
