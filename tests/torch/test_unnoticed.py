"""What a fused model shows to warnings, logs, tracebacks, debuggers and tools, beside the same
model unfused, and what the summary says of a layer that is not fused."""

import ast
import contextlib
import functools
import importlib
import linecache
import logging
import re
import sys
import traceback
import warnings
from unittest import mock

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from blocks import (
    NOTHING,
    SHAPE,
    SUM,
    Parts,
    Yolo,
    chain,
    check_step,
    compiled,
    fused_twins,
    fusions,
    look_at_callers,
    with_forward,
)
from ranks import DEVICE, on_ranks
from sorts import PassesOperators, Tagged

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")
log = logging.getLogger(__name__)


def batch():
    return torch.randn(2, *SHAPE).double()


class Talkative:
    def __getattr__(self, name):
        warnings.warn(name, stacklevel=2)

    def __getitem__(self, key):
        warnings.warn("item", stacklevel=2)

    def __add__(self, other):
        warnings.warn("sum", stacklevel=2)

    def __iter__(self):
        warnings.warn("iterator", stacklevel=2)
        yield 1
        warnings.warn("next", stacklevel=2)


class Speaks(Yolo):
    def forward(self, x):
        message, thing = "hello", Talkative()
        y = self.bn(self.conv(x))
        y = self.act(y)
        for level in range(1, 9):
            warnings.warn(message, DeprecationWarning, stacklevel=level)
        log.warning(
            message,
        )
        (
            logging.getLogger(__name__)
            .getChild(message)
            .warning(message)
        )  # fmt: skip
        result = thing.relu, thing.other, thing[0], thing + 1
        for each in thing:
            result += (each,)
        result = y.T
        return y


@on_ranks(2)
def test_warnings_and_logs_name_the_same_places(rank):
    def places(model):
        records, handler = [], logging.Handler()
        handler.emit = lambda each: records.append((each.pathname, each.funcName, each.lineno))
        log.addHandler(handler)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(batch())
        log.removeHandler(handler)
        return records, [(str(each.message), each.filename, each.lineno) for each in caught]

    torch.set_warn_always(True)
    models = fused_twins(nn.Sequential(nn.Sequential(Speaks())))
    ours, theirs = map(places, models)
    assert fusions(models[0]) == {"0.0.bn": "SiLU"}
    assert ours == theirs
    assert tuple(map(len, ours)) == (2, 15)


def failure(model):
    """The message, the lines of this file, and the variables that a debugger would find there."""
    with pytest.raises((TypeError, AttributeError, ValueError, RuntimeError)) as caught:
        model(batch())
    frames = [each for each in traceback.walk_tb(caught.tb) if "<block" in str(each[0])]
    kinds = [{type(value) for value in frame.f_locals.values()} for frame, _ in frames]
    assert not any(kind.__name__ == "Deferred" for each in kinds for kind in each)
    return str(caught.value), [line for _, line in frames]


@on_ranks(2)
def test_a_failure_in_the_model_has_the_same_message_and_lines(rank):
    faults = "self.relu(y, 1)", "self.finish(y, 1)", "self.missing(y)", "self.training(y)", "y + ''"
    faults += "(self.down\n.missing\n.weight)", "self.relu(torch.missing)", "1 + None"
    faults += "f.gelu(y, 'none')", "getattr(self, 'missing')", "0\nfor each in 1: pass"
    for fault in faults:
        block = with_forward(compiled(f"y = self.bn(x)\nz = {fault}\nreturn z"))
        ours, theirs = map(failure, fused_twins(block))
        assert ours == theirs


@on_ranks(2)
def test_the_failure_of_a_deferred_norm_shows_its_call_last(rank):
    bodies = {
        "y = self.bn(\n x[:, :2])\ny += 0 * y\nreturn self.relu(y)": 2,
        "x = x[:, :2]\nreturn self.relu(\n self.bn(x))": 4,
        "y = self.down(x)\nreturn self.relu(y)": 2,
    }
    for body, line in bodies.items():
        block = with_forward(compiled(body))
        block.down[1] = nn.BatchNorm2d(4)
        message, lines = failure(fused_twins(block)[0])
        assert ("channels" in message, lines[-1]) == (True, line), body
        syncbn_torch.reset()


@on_ranks(2)
def test_a_function_that_looks_at_its_callers_finds_tensors(rank):
    class Outer(Parts):
        def forward(self, x):
            first = self.bn(x)
            alias = first
            second = self.inner(alias)
            second += first
            return self.relu_(second)

    block = Outer()
    block.inner = with_forward(
        compiled("y = self.relu(self.conv(x))\nself.look()\nreturn self.bn(y)")
    )
    models, seen = fused_twins(block), []
    for model in models:
        model.inner.look = lambda: seen.append(look_at_callers(2))
        model(batch())
    assert fusions(models[0])["inner.bn"] == f"{SUM} and ReLU"
    assert seen[0] == seen[1]
    assert seen[0][-1][2] == dict.fromkeys(("x", "first", "alias"), (torch.Tensor, (2, *SHAPE)))


def count_batches(block, *_):
    return float(block.bn.num_batches_tracked)


class CountsBatches:
    def __get__(self, block, _):
        return count_batches(block)


class Table(dict):
    def __getitem__(self, name):
        return count_batches(self.block) if name == "gain" else super().__getitem__(name)


def with_gain(method):
    def find(self, name):
        return count_batches(self) if name == "gain" else getattr(nn.Module, method)(self, name)

    return {method: find}


@on_ranks(2)
def test_code_behind_an_attribute_finds_that_the_norm_has_run(rank):
    def twins(members, gain="self.gain"):
        forward = compiled(f"y = self.bn(x)\ngain = {gain}\nreturn self.relu(y) * gain")
        return fused_twins(type("Block", (Parts,), {"forward": forward, **members})())

    for gain in ("self.gain", "getattr(self, 'gain')"):
        for members in (
            {"gain": property(count_batches)},
            {"gain": functools.cached_property(count_batches)},
            {"gain": CountsBatches()},
            with_gain("__getattr__"),
            with_gain("__getattribute__"),
        ):
            assert check_step(*twins(members, gain)) == {"bn": NOTHING}, members
    for method, convert in (("__bool__", bool), ("__len__", int)):
        members = {method: lambda block, convert=convert: convert(count_batches(block))}
        assert check_step(*twins(members, "2 if self else 3")) == {"bn": NOTHING}, method
    pair = twins({})
    for block in pair:
        block._buffers = Table(gain=None)
        block._buffers.block = block
    assert check_step(*pair) == {"bn": NOTHING}
    assert check_step(*twins({"gain": 2}, "self.gain if self.conv else 3")) == {"bn": "ReLU"}


@on_ranks(2)
def test_an_attribute_hides_a_child_as_it_does_in_python(rank):
    pair = fused_twins(with_forward(compiled("return self.relu(self.bn(x))")))
    assert check_step(*pair) == {"bn": "ReLU"}
    type(pair[0]).relu = nn.SiLU()
    assert check_step(*pair) == {"bn": "SiLU"}
    for block in pair:
        vars(block)["relu"] = nn.GELU()
    assert check_step(*pair) == {"bn": "GELU"}


@on_ranks(2)
def test_a_variable_that_had_the_norm_may_be_deleted(rank):
    body = "y = self.bn(x)\nz = y\ndel y\nreturn self.relu(z)"
    assert "bn" in check_step(*fused_twins(with_forward(compiled(body))))


@on_ranks(2)
def test_a_debugger_steps_through_the_models_own_code(rank):
    def steps(model):
        def trace(frame, event, _):
            if "<block" in frame.f_code.co_filename:
                seen.append((event, frame.f_lineno, [*map(type, frame.f_locals.values())]))
            return trace

        seen = []
        sys.settrace(trace)
        model(batch())
        sys.settrace(None)
        return seen

    model, plain = fused_twins(with_forward(compiled("y = self.bn(x)\nreturn self.relu(y)")))
    assert steps(model) == steps(plain) != []
    assert "since a debugger" in syncbn_torch.summary(model)
    model(batch())
    assert fusions(model) == {"bn": "ReLU"}


@on_ranks(2)
def test_a_function_that_a_tool_has_wrapped_is_called(rank):
    cases = [
        (torch.Tensor, "__add__", "self.relu(y + x)"),
        (torch.Tensor, "__iadd__", "y += x\nreturn self.relu(y)"),
        (torch.Tensor, "add", "self.relu(y.add(x))"),
        (torch.Tensor, "relu", "y.relu()"),
        (torch, "add", "self.relu(torch.add(y, x))"),
        (torch, "relu", "self.relu(y)"),
        (torch, "relu_", "self.relu_(y)"),
        (torch._C._nn, "silu", "self.silu(y)"),
        (torch._C._nn, "hardtanh", "f.hardtanh(y, 0, 6)"),
        (torch._VF, "dropout", "self.relu(f.dropout(y, 0))"),
        (functional, "silu", "self.silu(y)"),
    ]
    for owner, name, end in cases:
        body = f"y = self.bn(x)\n{end if 'return' in end else 'return ' + end}"
        model, plain = fused_twins(with_forward(compiled(body)))
        own = getattr(owner, name)
        with mock.patch.object(owner, name, lambda *a, own=own, **k: own(*a, **k) * 2):
            assert check_step(model, plain) == {"bn": NOTHING}, body
        assert check_step(model, plain) != {"bn": NOTHING}, body
    model, plain = fused_twins(chain(nn.ReLU()))
    with mock.patch.object(torch, "relu", torch.tanh):
        assert check_step(model, plain) == {"1": NOTHING}


def write_module(folder, text):
    (folder / "edited.py").write_text(f"from blocks import *\nclass Block(Parts):\n{text}")
    importlib.invalidate_caches()


@on_ranks(2)
def test_the_first_step_compiles_each_line_a_fixed_number_of_times(rank, tmp_path):
    def count(source, *args, **kwargs):
        sizes.append(sum(1 for _ in ast.walk(source)) if isinstance(source, ast.AST) else 0)
        return plain_compile(source, *args, **kwargs)

    plain_compile, totals = compile, []
    for methods in (4, 16):
        text = "".join(
            f" def m{i}(self, x):\n  return self.relu(self.bn(x))\n" for i in range(methods)
        )
        text += " def forward(self, x):\n" + "".join(
            f"  x = self.m{i}(x)\n" for i in range(methods)
        )
        path, names, sizes = tmp_path / f"{rank}-{methods}.py", {"Parts": Parts}, []
        path.write_text(f"class Block(Parts):\n{text}  return x\n")
        exec(compile(path.read_text(), path, "exec"), names)
        model, _ = fused_twins(names["Block"]())
        with mock.patch("builtins.compile", count):
            model(batch())
        assert fusions(model) == {"bn": "ReLU"}
        totals.append(sum(sizes))
    assert 0 < totals[1] < 4 * totals[0]


@on_ranks(2)
def test_a_reloaded_or_cloudpickled_class_is_fused(rank, tmp_path):
    folder, sys.dont_write_bytecode = tmp_path / str(rank), True
    folder.mkdir()
    sys.path.append(str(folder))
    write_module(folder, " def forward(self, x):\n  return self.relu(self.bn(x))\n")
    module = importlib.import_module("edited")
    assert check_step(*fused_twins(module.Block())) == {"bn": "ReLU"}
    write_module(folder, " def forward(self, x):\n  y = self.bn(x)\n  return self.silu(y)\n")
    models = fused_twins(importlib.reload(module).Block())
    assert check_step(*models) == {"bn": "SiLU"}

    cloudpickle.register_pickle_by_value(module)
    stored = cloudpickle.dumps(models)
    pair = cloudpickle.loads(stored)
    assert check_step(*models) == {"bn": "SiLU"}
    check_step(*pair)
    assert check_step(*pair) == {"bn": "SiLU"}
    (folder / "edited.py").unlink()
    linecache.clearcache()
    pair = cloudpickle.loads(stored)
    check_step(*pair), check_step(*pair)
    assert "since Block.forward has no source" in syncbn_torch.summary(pair[0])


@on_ranks(2)
def test_the_summary_says_why_each_layer_is_not_fused(rank):
    def reason(body, around=lambda _: contextlib.nullcontext(), call=nn.Module.__call__, **file):
        model, _ = fused_twins(nn.Sequential(with_forward(compiled(body, **file))))
        with around(model[0]):
            call(model, batch().requires_grad_())
        return re.search("not fused, since (.*): 0.(bn|down.1)", syncbn_torch.summary(model))[1]

    def hook(name):
        return lambda block: block.get_submodule(name).register_forward_hook(lambda *_: None)

    usual, mask = "return self.relu(self.bn(x))", torch.ones(1, 1, 1, dtype=torch.bool)
    found = {
        "comes next": [reason("return self.conv(self.bn(x))"), reason("return self.bn(x) * 2")],
        "returns the value": [reason("return self.bn(x)")],
        "other code uses": [reason("y = self.bn(x)\nreturn self.relu(y) * y")],
        "with or try": [reason("with torch.enable_grad():\n x = self.bn(x)\nreturn self.relu(x)")],
        "remove the hook": [
            reason(usual, hook("bn")),
            reason(usual, hook("relu")),
            reason("return self.relu(self.down(x))", hook("down")),
        ],
        "forward has no source": [
            reason(usual, on_file=lambda _: ""),
            reason("return self.relu(self.down(x))", on_file=lambda _: ""),
        ],
        "differs from its file": [reason(usual, on_file=lambda text: text.replace("relu", "silu"))],
        "uses locals": [reason(f"locals()\n{usual}")],
        "uses global": [reason(f"global unused\n{usual}")],
        "a helper function": [reason("return (lambda bn: bn(x).relu())(self.bn)")],
        "a mask": [reason(usual, lambda _: syncbn_torch.masked(mask))],
        "dispatch mode": [reason(usual, lambda _: PassesOperators())],
        "anomaly": [reason(usual, lambda _: torch.autograd.set_detect_anomaly(True))],
        "checkpoint": [reason(usual, call=lambda m, x: checkpoint(m, x, use_reentrant=False))],
        "subclass": [reason(usual, call=lambda m, x: m(x.as_subclass(Tagged)))],
    }
    for words, reasons in found.items():
        assert all(words in each for each in reasons), (words, reasons)
