"""What fuse=True finds in a forward, and what it must leave alone. Each model is compared with its
plain copy on the joined batch."""

import functools

import pytest
import torch
from torch import nn

import syncbn_torch
from blocks import (
    NOTHING,
    SUM,
    Configurable,
    WithActivation,
    Yolo,
    chain,
    check_step,
    compiled,
    conv,
    fused_twins,
    with_forward,
)
from ranks import DEVICE, on_ranks

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="what is found is the same on any device")
SUM_RELU = f"{SUM} and ReLU"


def check_bodies(cases):
    """Each body begins with y, the output of self.bn. Its case says what that is fused with."""
    for body, wanted in cases.items():
        block = with_forward(compiled(f"x = x * 1\ny = self.bn(self.conv(x))\n{body}"))
        try:
            found = check_step(*fused_twins(block))
            assert {path: found.get(path) for path in wanted} == wanted
        except Exception as error:
            raise AssertionError(body) from error


def of_the_norm(cases):
    return {body: {"bn": what} for what, bodies in cases.items() for body in bodies}


@on_ranks(2)
def test_each_activation_is_found_as_a_module_in_place_or_not(rank):
    kinds = {nn.ReLU: "ReLU", nn.ReLU6: "ReLU6", nn.SiLU: "SiLU", nn.Hardswish: "Hardswish"}
    kinds[functools.partial(nn.LeakyReLU, 0.3)] = "leaky ReLU"
    cases = [(kind(inplace=on), name) for kind, name in kinds.items() for on in (False, True)]
    others = nn.GELU("tanh"), nn.Hardtanh(), nn.LeakyReLU(-0.5), nn.PReLU(), nn.Tanh()
    for activation, name in [*cases, (nn.GELU(), "GELU"), *((each, NOTHING) for each in others)]:
        model = chain(nn.Identity(), nn.Dropout(0), nn.Sequential(activation))
        assert check_step(*fused_twins(model)) == {"1": name}


@on_ranks(2)
def test_a_subclass_of_an_activation_is_fused_unless_an_option_is_a_property(rank):
    class Inherits(nn.LeakyReLU):
        pass

    class Looks(nn.LeakyReLU):
        negative_slope = property(lambda self: self.norms[0].running_var[0].item(), lambda *_: None)

    assert check_step(*fused_twins(chain(Inherits(0.2)))) == {"1": "leaky ReLU"}
    model = chain(Looks())
    model[2].norms = [model[1]]
    assert check_step(*fused_twins(model)) == {"1": NOTHING}


@on_ranks(2)
def test_functional_and_in_place_forms_are_found(rank):
    cases = {
        "ReLU": [
            "return f.relu(y)",
            "return torch.relu_(y)",
            "return y.relu()",
            "y.relu_()\nreturn y * y",
            "z = y\nf.relu(y, inplace=True)\nreturn z",
            "return torch.cat([self.relu(y), x], 1)",
            "return self.relu(y) if self.training and self.relu else y",
            "if hasattr(self, 'bn') and isinstance(self.relu, nn.ReLU):\n return self.relu(y)",
        ],
        "ReLU6": ["return f.relu6(y, True)", "return f.hardtanh_(y, 0, 6)"],
        "leaky ReLU": ["return f.leaky_relu(y, negative_slope=0)", "return f.leaky_relu_(y, 2)"],
        "SiLU": ["return self.finish(y)", "z: torch.Tensor = y\nreturn self.finish(z, gain=3)"],
        "GELU": [
            "for act in self.acts:\n y = act(y)\nreturn y",
            "for i in (0, 1):\n y = self.acts[i](y)\nreturn y",
        ],
        SUM: ["return x + y", "return f.relu6(y + x)", "return torch.tanh(y + x + x)"],
        SUM_RELU: [
            "y += x\nreturn self.relu_(y)",
            "return self.relu(x + y)",
            "return self.relu(self.acts[0](y) + self.acts[0](x))",
            "y.add_(x)\nreturn self.relu(y)",
            "return torch.add(y, x).relu_()",
            "y = y + x\ny += x\nreturn self.relu(y)",
            "z = 0\nz += y\nz += x\nreturn self.relu(z + 0)",
        ],
        f"{SUM} and leaky ReLU": ["return f.leaky_relu(y + x, 0.2, True)"],
        f"{SUM} and SiLU": ["return self.silu(y + x)"],
    }
    check_bodies(of_the_norm(cases))


@on_ranks(2)
def test_the_later_of_two_norms_takes_their_sum(rank):
    bodies = "x = self.down(x)\ny += x\nreturn self.relu_(y)", "return f.relu(y + self.down(x))"
    check_bodies({body: {"bn": NOTHING, "down.1": SUM_RELU} for body in bodies})


@on_ranks(2)
def test_a_norm_stays_unfused_where_fusing_could_be_noticed(rank):
    second_uses = [
        "return self.relu(y) * y",
        "z = y\nreturn self.relu(y) * z",
        "return (y + x) * y",
        "return f.relu(y + y)",
        "z = 0\nfor _ in 'ab':\n z = z + f.silu(y)\nreturn z",
        "for _ in (1, 2):\n z = f.silu(y)\n if self.training:\n  break\n y = x\nreturn z * y",
        "later = lambda: y\nreturn self.relu(y) * later()",
        "return self.relu(y) * sum([y * k for k in (1, 2)])",
        "self.kept = y\nreturn self.relu(y) * self.kept",
        "return self.relu(y) * locals()['y']",
        "try:\n z = self.relu(y)\n raise KeyError\nexcept KeyError:\n y *= z\nreturn y",
    ]
    aliases = [
        "z = x * 2\nw = z\nz += y\nreturn self.relu(z) * w",
        "z = y\ny += self.down(x)\nreturn self.relu(y) * z",
        "z = self.acts[0](y)\ny += self.down(x)\nreturn self.relu(y) * z",
        "z = y[:]\ny += self.down(x)\nreturn self.relu(y) * z",
    ]
    observers = [
        "m = self.bn.running_mean.sum()\nreturn self.relu(y) * m",
        "m = self.statistic\nreturn self.relu(y) * m",
        "with torch.no_grad():\n z = self.relu(y)\nreturn x * z + self.bn.weight.sum() * 0 * y",
        "return self.relu(Square.apply(y))",
        "return self.relu(y) if type(y) is torch.Tensor else x",
    ]
    other_sums = ["return f.relu(y + 1)", "return f.relu(y + x[:, :1])", "return y.add(x, alpha=2)"]
    other_sums.append("return f.relu(y + x.detach().float())")
    check_bodies(of_the_norm({NOTHING: second_uses + aliases + observers + other_sums}))


@on_ranks(2)
def test_what_pytorch_would_not_save_may_still_be_changed_in_place(rank):
    cases = {
        SUM: [
            "y = f.relu6(y + x)\ny *= 2\nreturn y",
            "y = f.leaky_relu(y + x)\ny *= 2\nreturn y",
        ],
        "SiLU": ["y = self.silu(y)\ny += x\nreturn y"],
    }
    changed_residual = "z = x * 2\nw = self.silu(self.other(y) + z)\nz *= 3\nreturn w * z"
    check_bodies({**of_the_norm(cases), changed_residual: {"other": SUM}})


@on_ranks(2)
def test_a_sum_is_laid_out_as_pytorchs_is(rank):
    def forward(self, x):
        residual = x.contiguous(memory_format=torch.channels_last)
        return self.relu(residual + self.bn(x)).permute(0, 2, 3, 1).view(len(x), -1)

    assert check_step(*fused_twins(with_forward(forward))) == {"bn": NOTHING}


@on_ranks(2)
def test_a_function_whose_source_is_stale_or_missing_runs_as_it_is(rank):
    for on_file in (lambda source: source.replace("relu", "silu"), lambda _: "", lambda _: "(\n"):
        forward = compiled("return self.relu(self.bn(x))", on_file=on_file)
        assert check_step(*fused_twins(with_forward(forward))) == {"bn": NOTHING}


@on_ranks(2)
def test_closures_super_private_names_and_starred_arguments_keep_their_meaning(rank):
    gain = 3

    class Block(Yolo):
        __offset = 2

        def tail(self, *rest, **named):
            return torch.stack(rest).sum(0) * named["by"]

        def forward(self, x):
            def inner(x):
                return self.second(x) + x

            x = self.act(inner(self.conv(super().forward(x))))
            return self.tail(self.third(x), by=self.third(x)) * gain + self.__offset

    block = Block()
    block.second, block.third = chain(), chain()
    wanted = {"bn": "SiLU", "second.1": f"{SUM} and SiLU", "third.1": NOTHING}
    assert check_step(*fused_twins(block)) == wanted


@on_ranks(2)
def test_the_blocks_of_yolo_and_mmcv_and_a_layers_own_forward(rank):
    orders = ("conv", "norm", "act"), ("norm", "act", "conv"), ("conv", "act", "norm")
    model = nn.Sequential(Yolo(), Yolo(), *map(Configurable, orders), conv(), WithActivation(3))
    found = check_step(*fused_twins(model))
    assert list(found.values()) == ["SiLU", "SiLU", "ReLU", "ReLU", NOTHING, "GELU"]


@on_ranks(2)
def test_ranks_may_differ_in_what_they_fuse(rank):
    body = "y = self.bn(x)\nx = self.down(x)\ny += x\nreturn self.silu(self.other(self.relu_(y)))"
    model, plain = fused_twins(with_forward(compiled(body)))
    syncbn_torch.convert_sync_batchnorm(model, fuse=rank == 0)
    assert len(check_step(model, plain)) == (0 if rank else 3)
