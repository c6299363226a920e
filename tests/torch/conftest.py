import contextlib
import os
import subprocess

import pytest
import torch

import tiers
import torchscript  # noqa: F401
from nodes import two_nodes
from ranks import PROGRAMS, syncbnctl, until

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
for name in ("SYNCBN_SOCKET", "SYNCBN_TIMEOUT"):
    os.environ.pop(name, None)


# The part of the tests that tiers.py assigns to it, or all of them.
TIER = os.environ.get("TEST_TIER")
deselected = set()


def pytest_addoption(parser):
    parser.addoption("--tap", action="store_true", help="list the results for tests/run.sh")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        tiers.mark(item)
    if TIER:
        others = {item for item in items if tiers.tier_of(item) != TIER}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def pytest_deselected(items):
    deselected.update(item.nodeid for item in items)


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["deselected"] = list(deselected)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    deselected.update(getattr(node, "workeroutput", {}).get("deselected", ()))


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("tap"):
        return
    settings = [os.environ.get(name) for name in ("TEST_GPUS", "SYNCBN_CUDA_EXCHANGE")]
    where = f"({' '.join(filter(None, [f'PyTorch {torch.__version__}', *settings]))})"
    lines = [f"# deselected - {name} {where}" for name in sorted(deselected)]
    for outcome, start in (("passed", "ok -"), ("failed", "not ok -"), ("error", "not ok -")):
        lines += [
            f"{start} {each.nodeid} {where}" for each in terminalreporter.stats.get(outcome, [])
        ]
    for each in terminalreporter.stats.get("skipped", []):
        reason = each.longrepr[2].replace("Skipped: ", "")
        lines.append(f"ok # SKIP {each.nodeid} {where}, since {reason}")
    terminalreporter.write_line("\n".join(lines))


@pytest.fixture(autouse=True)
def _keep_away_from_this_machines_service(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "syncbn_torch._groups.daemons.SERVICE_SOCKET", str(tmp_path / "service.sock")
    )


@pytest.fixture
def start_daemon(tmp_path):
    with contextlib.ExitStack() as daemons:

        def start(name="service", config="", prefix=()):
            path = str(tmp_path / f"{name}.sock")
            (tmp_path / f"{name}.conf").write_text(config)
            command = [
                PROGRAMS / "syncbnd",
                "--socket",
                path,
                "--config",
                tmp_path / f"{name}.conf",
            ]
            daemon = daemons.enter_context(subprocess.Popen([*prefix, *command]))
            daemons.callback(daemon.kill)
            until(lambda: syncbnctl("status", "--socket", path).returncode == 0)
            return path

        yield start


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as made:
        yield made
