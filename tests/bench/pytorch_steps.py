"""Whole training steps on two ranks, eager and compiled, and the memory that they keep."""

import copy

from timing import Table, compare, trainer  # isort: skip

import torch
import torch.distributed as dist
from torch import nn

import baselines
from models import MODELS, SILU_MODELS, SMALL_MODELS, from_timm
from pytorch_layers import synchronized

PLAIN = "unsynchronized BatchNorm"
CONVERSIONS = {"fused": {"fuse": True}, "unfused": {}}
SIDES = [*CONVERSIONS, "gloo", "floor"]
SIZES = ["small", "large"]
# Fusion learns from the first steps.
WARM_UPS = 2


def chosen(cases, options):
    return {name: case for name, case in cases.items() if name in (options.models or cases)}


def own_batch(rank, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * (1 + rank / 2)


def variant_of(name, x):
    return f"{name}, {'x'.join(map(str, x.shape))}"


def converted(plain, sides):
    return {
        side: synchronized(copy.deepcopy(plain), **settings)
        for side, settings in CONVERSIONS.items()
        if side in sides
    }


def distributed(model, **options):
    return nn.parallel.DistributedDataParallel(
        model, broadcast_buffers=False, gradient_as_bucket_view=True, **options
    )


def outcome(model, step):
    torch.manual_seed(0)
    loss = step()
    return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_same_outcome(found, wanted, what):
    """Rounding flips some ReLUs of a deep model, and each flip changes the gradients."""
    for name, tolerance, ours, theirs in zip(("loss", "gradient"), (1e-3, 0.1), found, wanted):
        error = ((ours - theirs).norm() / theirs.norm()).item()
        assert error <= tolerance, f"the {name} of {what} is off by {error:.2g} of itself"


def time_steps(rank, options, cases, prepare):
    """Yields each variant's name, and the times of each side. The weights stay as they are, so that
    the sides can be compared with each other at any step."""
    is_alone = dist.get_world_size() == 1
    barrier = (lambda: None) if is_alone else baselines.barrier_of_two(rank)
    wrap = distributed if options.ddp else lambda model: model

    def step_of(model, x):
        step = trainer(model, x, lr=0)
        return step if options.ddp else lambda: (step(), barrier())[0]

    for name, case in cases.items():
        torch.manual_seed(0)
        eager = case.make()
        models = {**converted(eager, options.sides), "plain": eager}
        models = {side: wrap(model) for side, model in models.items()}
        eager, models = models["plain"], {side: prepare(each) for side, each in models.items()}
        for size in options.sizes:
            x = own_batch(rank, getattr(case, size))
            steps = {side: step_of(model, x) for side, model in models.items()}
            for step in [*steps.values()] * WARM_UPS:
                step()
            peers = {
                "gloo": baselines.using(baselines.over_gloo, step_of(eager, x)),
                "floor": baselines.using(baselines.with_barriers(barrier), steps["plain"]),
            }
            # One rank's batch may have two values a channel, and then rounding decides all.
            checked = torch.cat([x, own_batch(1, x.shape)]) if is_alone else x
            wanted = outcome(eager, baselines.using(baselines.over_gloo, step_of(eager, checked)))
            for side in (side for side in models if side in CONVERSIONS):
                found = outcome(models[side], step_of(models[side], checked))
                assert_same_outcome(found, wanted, f"{name}, {side},")
            steps.update((side, step) for side, step in peers.items() if side in options.sides)
            times = compare(list(steps.values()), options.rounds, options.repeats, warms_up=False)
            yield variant_of(name, x), dict(zip(steps, times))


def tabulate(tables, measurements):
    for variant, times in measurements:
        for (ours, theirs), table in tables.items():
            if ours in times and theirs in times:
                table.add(variant, times[ours], times[theirs])
    for table in tables.values():
        table.emit()


def steps(rank, options):
    work = "Step under DDP" if options.ddp else "Step"
    tables = {
        ("fused", "plain"): Table(f"{work}, fused", PLAIN, each=1.05, mean=0.95),
        ("unfused", "plain"): Table(f"{work}, not fused", PLAIN, mean=1.05),
        ("floor", "plain"): Table(f"{work} with a bare barrier at each layer", PLAIN),
        ("unfused", "gloo"): Table(f"{work}, not fused", "sums all-reduced over gloo", each=0.5),
    }
    tabulate(tables, time_steps(rank, options, chosen(MODELS, options), lambda model: model))


def further_steps(rank, options, work="Step of a further model", left_out=("gloo",)):
    options = copy.copy(options)
    options.sides = [side for side in options.sides if side not in left_out]
    tables = {
        ("fused", "plain"): Table(f"{work}, fused", PLAIN, mean=0.97),
        ("unfused", "plain"): Table(f"{work}, not fused", PLAIN, mean=1.02),
        ("fused", "unfused"): Table(f"{work}, fused", "the same, not fused", each=1),
        ("floor", "plain"): Table(f"{work} with a bare barrier at each layer", PLAIN),
    }
    cases = {name: from_timm(name) for name in options.timm}
    tabulate(tables, time_steps(rank, options, cases, lambda model: model))


def further_steps_alone(rank, options):
    """On two cores, only one rank leaves the worker its own. It waits for no other rank."""
    further_steps(rank, options, "Step of a further model on one rank", ("gloo", "floor"))


def compiled(rank, options):
    options = copy.copy(options)
    options.sides = [side for side in options.sides if side in CONVERSIONS]
    options.sizes, options.repeats = options.sizes[-1:], 5 * options.repeats
    work, beside = "Compiled step" + " under DDP" * options.ddp, f"compiled {PLAIN}"
    tables = {
        ("fused", "plain"): Table(f"{work}, fused", beside, each=1.05, mean=1.05),
        ("unfused", "plain"): Table(f"{work}, not fused", beside, each=1.05, mean=1.05),
    }
    tabulate(tables, time_steps(rank, options, chosen(SMALL_MODELS, options), compile_whole))


def compile_whole(model):
    return torch.compile(model, dynamic=False)


def kibibytes_kept(model, x, warm_ups=WARM_UPS):
    """What the forward pass allocates for tensors and does not free."""
    for _ in range(warm_ups):
        model(x).sum().backward()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss = model(x).sum()
    loss.backward()
    events = profile.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]") / 1024


def memory(rank, options):
    tables = {
        side: Table(f"Memory kept for backward, {name}", PLAIN, unit="KiB")
        for side, name in (("fused", "fused"), ("unfused", "not fused"))
    }
    for name, case in chosen(MODELS, options).items():
        plain, x = case.make(), own_batch(rank, getattr(case, options.sizes[-1]))
        theirs = kibibytes_kept(plain, x)
        for side, model in converted(plain, options.sides).items():
            target = (0.75 if name in SILU_MODELS else 1) if side == "fused" else 0
            tables[side].add(variant_of(name, x), [[kibibytes_kept(model, x)]], [[theirs]], target)
    for table in tables.values():
        table.emit()
