"""With any variable of ours set, syncbn_torch.pth has Python import this at its start. Once
something imports PyTorch, this checks the variables, or for SYNCBN_INSTALL imports syncbn_torch."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_ANSWERS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def read_switch(variable: str, choices: str = "1 or 0") -> bool:
    answer = _ANSWERS.get(_read(variable))
    if answer is None:
        message = f'{variable} is "{os.environ[variable]}"; it must be {choices}'
        raise ValueError(message)
    return answer


def installs_for_ddp() -> bool:
    return _read("SYNCBN_INSTALL") == "ddp"


def installs() -> bool:
    return installs_for_ddp() or read_switch("SYNCBN_INSTALL", "1, ddp or 0")


class _AfterTorch:
    """A finder that lets the others find PyTorch, and adds to its loading."""

    _is_asking = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                import _syncbn_environment

                # PyTorch cannot be loaded twice, so any refusal comes first.
                is_on = installs()
                if is_on:
                    # Frameworks would take an ImportError to mean that PyTorch is missing.
                    _syncbn_environment.require_gil(RuntimeError, ", or unset SYNCBN_INSTALL")
                load(module)
                if is_on:
                    importlib.import_module("syncbn_torch")
                else:
                    # A package that cannot load must not stop a program that does not use it.
                    with contextlib.suppress(OSError):
                        _syncbn_environment.check_variables()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def watch_for_torch() -> None:
    if not any(isinstance(finder, _AfterTorch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTorch())
