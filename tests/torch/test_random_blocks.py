"""Random blocks, fused and unfused: their values, what they show, what they free and which of their
gradients need an exchange."""

import contextlib
import gc
import random
import traceback
import weakref

import pytest
import torch

import syncbn_torch
from blocks import (
    NOTHING,
    SUM,
    Parts,
    compiled,
    fused_twins,
    fusions,
    look_at_callers,
    with_forward,
)
from oracle import assert_near
from ranks import DEVICE, on_ranks

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="what is found is the same on any device")
# PyTorch refuses to add a tensor's own transpose to it in place.
OVERLAP = "refer to a single memory location"
for_seeds = pytest.mark.parametrize(
    "seeds",
    [range(200), pytest.param(range(200, 10000), marks=pytest.mark.long)],
    ids=["few", "many"],
)


def random_body(draw, start="x, y, z = x * 1, x.sin(), x.cos()"):
    """Statements on a few variables, which so come to alias and outlive each other."""
    names = ["x", "y", "z"]
    simple = [
        *["{a} = self.bn({b})", "{a} = self.other({b})", "{a} = self.down({b})"] * 3,
        *["{a} = self.relu({b})", "{a} = self.silu({b})", "{a} = f.gelu({b})"] * 2,
        *["{a} = {b} + {c}", "{a} += {b}"] * 2,
        *("{a} = {b}", "{a} = self.acts[0]({b})", "{a} = self.conv({b})", "{a} = {b}[:]"),
        *("{a} = self.relu_({b})", "f.hardswish({a}, True)", "{a}.add_({b})", "{a} *= 0.5"),
        *("{a} = f.relu6(self.bn({b}) + {c})", "{a} = self.finish({b} + self.other({c}))"),
        *("{a} = self.bn({b}) + {c} + {a}", "{a} = 0 + {b}", "{a} += 0"),
        *("{a} = self.conv(self.silu(self.bn({b})))", "{a} = {b} * {c}.cos()", "{a} = {b}.mT"),
        *("{a}, {b} = {b}, {a}", "{a} = {b} if self.training else {c}"),
        *("{a} = {b} + self.statistic", "{a} = self.bn({b}); {a} += {c}; {b} = self.relu({a})"),
        *("self.look()", "self.look({a})", "{a} = self.bn({b}); self.look()", "self.fail({a})"),
        "{a} = self.bn({a}); {b} = self.down({b}); {a} += {b}; {c} = self.silu({a})",
    ]
    heads = ["if self.training:", "if not self.training:", "for _ in (1, 2):"]
    heads.append("with contextlib.nullcontext():")

    def block(length, depth, in_loop):
        lines, last = [], draw.choice(names)
        for _ in range(length):
            if depth < 2 and draw.random() < 0.15:
                head = draw.choice(heads)
                inner = block(draw.randint(1, 3), depth + 1, in_loop or head.startswith("for"))
                lines += [head, *(f" {line}" for line in inner)]
            elif in_loop and draw.random() < 0.15:
                lines.append(draw.choice(["break", "continue"]))
            else:
                a, b, c = (draw.choice([*names, last, last]) for _ in range(3))
                lines.append(draw.choice(simple).format(a=a, b=b, c=c))
                last = a
        return lines

    result = ", ".join(draw.sample(names, draw.randint(1, 3)))
    return "\n".join([start, *block(draw.randint(2, 8), 0, in_loop=False), f"return [{result}]"])


def outcome(model, x):
    """Returns tensors, and what was seen from inside. Backward may refuse what the statements
    changed in place."""
    x, seen = x.clone().requires_grad_(), []
    model.look = lambda *_: seen.append(look_at_callers(1))
    try:
        y = torch.stack(model(x))
    except (AttributeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and OVERLAP not in str(error):
            raise
        lines = [each[:3] for each in traceback.extract_tb(error.__traceback__)[2:]]
        return [*model.buffers()], [*seen, str(error), lines]
    try:
        grads = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True)
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        grads = []
    return [y, *model.buffers(), *grads], seen


def twins_of_one_class():
    Block, models = type(with_forward(lambda self, x: x)), fused_twins(Parts())
    for model in models:
        model.__class__, model.look = Block, lambda *_: None
    syncbn_torch.convert_sync_batchnorm(models[0], fuse=True)
    return Block, models


@for_seeds
@pytest.mark.parametrize("recompute", [False, True])
@on_ranks(2)
def test_random_blocks_compute_what_they_do_unfused(rank, seeds, recompute):
    seen, (Block, models) = set(), twins_of_one_class()
    syncbn_torch.convert_sync_batchnorm(models[0], recompute=recompute)
    syncbn_torch.convert_sync_batchnorm(models[1], fuse=False)
    for seed in seeds:
        body = random_body(random.Random(seed))
        x = torch.randn(4, 3, 2, 2).double() + rank
        Block.forward = compiled(body)
        (ours, seen_by_us), (theirs, seen_by_them) = (outcome(model, x) for model in models)
        assert seen_by_us == seen_by_them, body
        assert len(ours) >= len(theirs), body
        for found, wanted in zip(ours, theirs):
            assert (found is None) == (wanted is None), body
            if wanted is not None:
                assert_near(found, wanted, 1e-8, f"seed {seed}:\n{body}\n")
        seen.update(fusions(models[0]).values())
    assert seen >= {NOTHING, SUM, f"{SUM} and ReLU", "ReLU", "SiLU", "GELU", "Hardswish"}


def count_survivors(model, *, differentiates):
    """Of the input and the convolutions' outputs: at each look without a graph, and at the end."""
    x = torch.randn(4, 3, 2, 2).double().requires_grad_(differentiates)
    watched, counts = [weakref.ref(x)], []
    hooks = [
        conv.register_forward_hook(lambda _, __, y: watched.append(weakref.ref(y)))
        for conv in (model.conv, model.down[0])
    ]

    def count(*_):
        counts.append(sum(each() is not None for each in watched))

    model.look, model.fail = (lambda *_: None) if differentiates else count, lambda _: 1 / 0
    with torch.set_grad_enabled(differentiates), contextlib.suppress(ZeroDivisionError):
        try:
            model(x)
        except RuntimeError as error:
            if OVERLAP not in str(error):
                raise
    del x
    count()
    for hook in hooks:
        hook.remove()
    return counts


@for_seeds
@on_ranks(2)
def test_random_blocks_free_what_plain_ones_do_without_the_collector(rank, seeds):
    Block, models = twins_of_one_class()
    gc.disable()
    for seed in seeds:
        body = random_body(random.Random(seed))
        Block.forward = compiled(body)
        for differentiates in (False, True):
            ours, theirs = (count_survivors(each, differentiates=differentiates) for each in models)
            # A change in place can tie PyTorch's own graph into a cycle.
            assert ours <= theirs if differentiates else ours == theirs, body


@for_seeds
@on_ranks(2)
def test_the_same_gradients_need_an_exchange_whether_or_not_a_rank_fuses(rank, seeds):
    def differentiate(model, chosen):
        leaves = [each.requires_grad_() for each in torch.randn(3, 4, 3, 2, 2).double().unbind()]
        loss, leaves = torch.stack(model(leaves)).sin().sum(), [*leaves, *model.parameters()]
        return torch.autograd.grad(loss, [leaves[each] for each in chosen], allow_unused=True)

    Block, (model, plain) = twins_of_one_class()
    syncbn_torch.convert_sync_batchnorm(model, fuse=rank == 0)
    compared = 0
    for seed in seeds:
        draw = random.Random(seed)
        body = random_body(draw, "x, y, z = x[0] * 1, x[1] * 1, x[2] * 1")
        Block.forward = compiled(body)
        everything = range(3 + len([*model.parameters()]))
        chosen = [draw.randrange(3), *draw.sample(everything[3:], draw.randint(0, 1))]
        try:
            wanted = differentiate(plain, everything)
        except (AttributeError, RuntimeError):
            continue
        found, compared = differentiate(model, chosen), compared + 1
        assert [each is None for each in found] == [wanted[each] is None for each in chosen], body
    assert compared > len(seeds) / 2
