"""Settings and systems on which syncbn would do nothing. Each is told once, and nothing else is."""

import contextlib
import copy
import logging
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import _syncbn_autoinstall
import _syncbn_environment
import syncbn_torch
from ranks import DEVICE, alone, barrier, failure_of, init, on_ranks, record_warnings, run

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")
CHECKOUT = Path(__file__).parents[2]
BUILD = CHECKOUT / os.environ.get("BUILD", "build")
NO_LAYER = "SYNCBN_INSTALL or install() has had no effect, since this job of 2 ranks"


@pytest.fixture
def warnings_of(tmp_path):
    """Runs a job to its exit, and returns the warnings of all its processes."""

    def run_job(size, main, **settings):
        def prepare(rank):
            os.environ["LOCAL_RANK"] = f"{rank}"
            handler = logging.FileHandler(tmp_path / "log")
            handler.setLevel(logging.WARNING)
            logging.getLogger("syncbn_torch").addHandler(handler)

        run(size, main, prepare=prepare, **settings)
        return (tmp_path / "log").read_text().splitlines()

    return run_job


def step(model):
    model(torch.randn(3, 2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_a_job_without_layers_is_warned_in_its_first_step(warnings_of):
    def main(rank):
        warnings = record_warnings()
        syncbn_torch.install()
        model = DistributedDataParallel(nn.BatchNorm1d(2))
        list(torch.utils.data.DataLoader(range(2), num_workers=1))
        assert not warnings
        for _ in range(2):
            step(model)
            assert len(warnings) == (rank == 0)

    (warning,) = warnings_of(2, main)
    assert NO_LAYER in warning
    assert "convert_sync_batchnorm(model)" in warning


@pytest.mark.parametrize("end", [dist.destroy_process_group, sys.exit, barrier])
def test_without_an_optimizer_it_is_warned_at_its_exit(warnings_of, tmp_path, end):
    def main(rank):
        syncbn_torch.install()
        init(rank, 2, f"file://{tmp_path}/store")
        barrier()
        end()

    (warning,) = warnings_of(2, main, distributed=False)
    assert NO_LAYER in warning


@pytest.mark.parametrize("case", ["installed", "converted", "frozen", "uninstalled", "later job"])
def test_a_job_with_layers_is_not_warned(warnings_of, tmp_path, case):
    def main(rank):
        syncbn_torch.install()
        model = nn.Sequential(nn.BatchNorm1d(2))
        DistributedDataParallel(nn.Linear(2, 2))
        if case == "later job":
            dist.destroy_process_group()
            init(rank, 2, f"file://{tmp_path}/store")
        if case == "uninstalled":
            syncbn_torch.uninstall()
        else:
            owner = syncbn_torch if case == "converted" else nn.SyncBatchNorm
            owner.convert_sync_batchnorm(model)
        step(model.train(case != "frozen"))
        barrier()

    assert warnings_of(2, main) == []


def test_nor_is_one_whose_layers_are_on_other_ranks(warnings_of):
    def main(rank):
        syncbn_torch.install()
        stage = dist.new_group([1, 2])
        if rank:
            step(nn.SyncBatchNorm(2, process_group=stage))
        barrier()
        dist.destroy_process_group()

    assert warnings_of(3, main) == []


@pytest.mark.parametrize("distributed", [False, True])
def test_nor_is_one_process(warnings_of, distributed):
    def main(_):
        syncbn_torch.install()
        step(nn.BatchNorm1d(2))

    assert warnings_of(1, main, distributed=distributed) == []


def test_nor_is_a_job_that_fails_before_it_has_a_model(warnings_of):
    def main(_):
        syncbn_torch.install()
        barrier()
        raise FileNotFoundError

    assert warnings_of(2, main, statuses=[1, 1]) == []


def complaints_about(**variables):
    warnings = record_warnings()
    with mock.patch.dict(os.environ, variables):
        for _ in range(2):
            syncbn_torch.convert_sync_batchnorm(nn.BatchNorm1d(1))
    return list(warnings)


@alone
def test_a_misspelt_variable_is_named_with_the_likely_one():
    for wrong, right in {
        "SYNCBN_FUSED": "SYNCBN_FUSE",
        "SYNCBN_FUSION": "SYNCBN_FUSE",
        "SYNCBN_INSTAL": "SYNCBN_INSTALL",
        "SYNCBN_AUTO_INSTALL": "SYNCBN_INSTALL",
        "SYNC_BN_INSTALL": "SYNCBN_INSTALL",
        "SYCNBN_INSTALL": "SYNCBN_INSTALL",
        "syncbn_install": "SYNCBN_INSTALL",
        "SYNCBN_TIMEOUT_SECONDS": "SYNCBN_TIMEOUT",
        "SYNCBN_SOCK": "SYNCBN_SOCKET",
        "SYNCBN_LOGLEVEL": "SYNCBN_LOG_LEVEL",
        "SYNCBN_SANDBOX": "SYNCBN_WORKER_SANDBOX",
        "SYNCBN_WORKER_CPU": "SYNCBN_WORKER_CPUS",
        "SYNCBN_EXCHANGE": "SYNCBN_CUDA_EXCHANGE",
    }.items():
        wanted = f"syncbn: {wrong} is unknown and has no effect; did you mean {right}?"
        assert complaints_about(**{wrong: "1"}) == [wanted]
    for wrong in ("SYNCBN_ENABLE", "SYNCBN_PORT", "SYNCBN_", "SYNCBN_\udcff" + "X" * 999):
        (warning,) = complaints_about(**{wrong: "1", "SYNCBN_FUSED": "1"})
        assert "did you mean SYNCBN_FUSE?" in warning
        assert warning.count("is unknown") == 2
    assert "The variables are SYNCBN_INSTALL, " in complaints_about(SYNCBN_ENABLE="1")[0]


@alone
def test_every_variable_that_the_sources_read_is_known():
    folders = [CHECKOUT / name for name in ("client", "daemon", "proto")]
    files = [
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".c", ".py")
    ]
    texts = [file.read_text() for file in files if file.name != "variables.c"]
    names = set(re.findall(r'"(SYNCBN_[A-Z_]+)"', "".join(texts)))
    assert len(names) > 10
    assert complaints_about(**dict.fromkeys(names, "1")) == []


@alone
def test_other_programs_variables_and_empty_ones_are_left_alone():
    others = "SYNC_BN SYNCBN SYNC_TIMEOUT SYNCBN_ROOT SYNCBN_SERVICE_HOST SYNCBN_PORT_80_TCP_ADDR"
    variables = dict.fromkeys(others.split(), "1")
    assert complaints_about(**variables, SYNCBN_PORT="tcp://10.0.0.1:80", SYNCBN_FUSED="") == []


@alone
def test_the_library_and_the_package_accept_the_same_switches():
    for value in (*_syncbn_autoinstall._ANSWERS, " On\n", "TRUE", "2", "ture", "1 1", "y"):
        os.environ["SYNCBN_FUSE"], is_refused = value, True
        with contextlib.suppress(ValueError):
            _syncbn_autoinstall.read_switch("SYNCBN_FUSE")
            is_refused = False
        assert bool(_syncbn_environment.check_variables()) == is_refused, value
    for os.environ["SYNCBN_FUSE"], os.environ["SYNCBN_INSTALL"] in (("", " Ddp"), ("ddp", "")):
        assert bool(_syncbn_environment.check_variables()) != _syncbn_autoinstall.installs()


@on_ranks(2)
def test_a_bad_value_is_refused_when_a_group_forms(rank):
    os.environ["SYNCBN_CUDA_EXCHANGE"] = "word"
    layer = syncbn_torch.SyncBatchNorm(2)
    failure_of(lambda: step(layer), "ARGUMENT", 'EXCHANGE is "word"; it must be fenced or words')


@pytest.mark.broad
def test_under_torchrun_a_misspelt_switch_is_told_once_without_any_import():
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=1", "--no-python", sys.executable, "-c"),
        "import sys, torch; assert 'syncbn_torch' not in sys.modules",
    ]
    environment = {**os.environ, "SYNCBN_INSTAL": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stderr.count("did you mean SYNCBN_INSTALL?") == 1


def test_a_converter_that_drops_a_layers_forward_is_told_of(warnings_of):
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    def main(_):
        syncbn_torch.install()
        warnings, model = record_warnings(), nn.Sequential(WithActivation(2), WithActivation(2))
        kept = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(model))
        assert type(nn.SyncBatchNorm.convert_sync_batchnorm(kept)[0]) is WithActivation
        copy.deepcopy(model)[0] = nn.SyncBatchNorm(2)
        assert not warnings
        nn.SyncBatchNorm.convert_sync_batchnorm(model)

    (warning,) = warnings_of(2, main)
    assert "replaced WithActivation with nn.SyncBatchNorm" in warning


def pretend_rocm():
    torch.version.hip = "6.4"


def test_on_rocm_installed_layers_are_pytorchs_own(warnings_of):
    def main(_):
        pretend_rocm()
        earlier = nn.SyncBatchNorm(2)
        syncbn_torch.install(fuse=True)
        for layer in (earlier, nn.SyncBatchNorm(2), copy.deepcopy(earlier)):
            with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
                step(layer)
            step(layer.eval())

    (warning,) = warnings_of(2, main)
    assert re.search("built for ROCm.* runs PyTorch's own code", warning)


@on_ranks(2)
def test_on_rocm_conversion_is_refused_and_a_loaded_model_only_evaluates(rank):
    stored, model = pickle.dumps(syncbn_torch.SyncBatchNorm(2)), nn.BatchNorm1d(2)
    pretend_rocm()
    loaded = pickle.loads(stored)
    for call in (
        lambda: syncbn_torch.convert_sync_batchnorm(model),
        lambda: syncbn_torch.convert_syncbn_model(model),
        lambda: syncbn_torch.convert_model(model),
        lambda: syncbn_torch.SyncBatchNorm(2),
        lambda: step(loaded),
    ):
        failure_of(call, "CUDA", "built for ROCm", "use torch.nn.SyncBatchNorm")
    assert not isinstance(model, syncbn_torch.SyncBatchNorm)
    step(loaded.eval())
    step(syncbn_torch.revert_sync_batchnorm(loaded).train())


def test_another_device_is_left_to_pytorch_or_refused(warnings_of):
    """PyTorch's lazy tensors are such a device, and need no hardware."""
    backend = pytest.importorskip("torch._lazy.ts_backend")

    def main(_):
        backend.init()
        syncbn_torch.install()
        x, installed = torch.randn(3, 2).to("lazy"), nn.SyncBatchNorm(2).to("lazy")
        for _ in range(2):
            with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
                installed(x)
        converted = syncbn_torch.convert_sync_batchnorm(nn.BatchNorm1d(2)).to("lazy")
        failure_of(lambda: converted(x), "ARGUMENT", "is on lazy", "use torch.nn.SyncBatchNorm")
        # PyTorch's code would ignore the mask.
        with syncbn_torch.masked(torch.ones(3, dtype=torch.bool).to("lazy")):
            failure_of(lambda: installed(x), "ARGUMENT", "is on lazy")

    (warning,) = warnings_of(2, main)
    assert re.search("is on lazy.* runs PyTorch's own code", warning)


FREE_THREADED = "cannot run on free-threaded Python .* use a standard build"


def check_refusals(python, pretend=""):
    for setting, module, error in (("0", "syncbn_torch", "Import"), ("1", "torch", "Runtime")):
        result = subprocess.run(
            [python, "-c", f"{pretend}import {module}"],
            env={**os.environ, "SYNCBN_INSTALL": setting},
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 1
        assert re.search(f"{error}Error: .*{FREE_THREADED}", result.stderr), result.stderr


def test_free_threaded_python_is_refused_at_import():
    pretend = "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; "
    check_refusals(sys.executable, pretend)


@alone
def test_free_threaded_python_is_refused_by_the_build():
    sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
    kind = runpy.run_path(str(CHECKOUT / "client/torch/hatch_build.py"))["NativeParts"]
    hook = kind(str(CHECKOUT), {}, None, None, "", "wheel")
    for call in (hook.dependencies, lambda: hook.initialize("standard", {})):
        with pytest.raises(SystemExit, match=FREE_THREADED):
            call()


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba")
def test_a_real_free_threaded_python_is_refused(tmp_path):
    packages = "-c", "conda-forge", "python-freethreading", "pip"
    subprocess.run(["micromamba", "create", "-qyp", tmp_path / "free", *packages], check=True)
    python = tmp_path / "free/bin/python"
    command = [python, "-m", "pip", "install", "--no-deps", CHECKOUT]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode
    assert re.search(FREE_THREADED, result.stdout + result.stderr)

    site = next(tmp_path.glob("free/lib/python3*t/site-packages"))
    shutil.unpack_archive(next(BUILD.glob("local-wheel/*.whl")), site, "zip")
    # The refusals come before PyTorch is loaded.
    (site / "torch.py").touch()
    check_refusals(python)
