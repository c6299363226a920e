"""Which tests `make test` runs, which `make test-broad` adds, and which `make test-long`."""

import pytest

from ranks import IS_SIMULATED, SHARE_A_GPU

# PyTorch takes several times as long on the simulator, so there a file's tier depends on how much
# it has to do with a GPU. Sharing one changes only how ranks wait.
QUICK_ON_GPUS = "test_cuda", "test_values"
OF_WAITING = "test_failures", "test_join", "test_recovery", "test_uneven_on_gpus", "test_values"
HARDLY_ON_GPUS = (
    "test_any_tensor",
    "test_check",
    "test_checkpoint",
    "test_compile",
    "test_conformer",
    "test_extension",
    "test_frameworks",
    "test_inductor",
    "test_local",
    "test_names",
    "test_set_up",
    "test_skips",
    "test_ultralytics",
)


def mark(item):
    file = item.path.stem
    if not IS_SIMULATED:
        return
    if file not in OF_WAITING if SHARE_A_GPU else file in HARDLY_ON_GPUS:
        item.add_marker(pytest.mark.long)
        item.add_marker(pytest.mark.simulated)
    elif file not in QUICK_ON_GPUS:
        item.add_marker(pytest.mark.broad)


def tier_of(item):
    return "broad" if item.get_closest_marker("broad") else "quick"
