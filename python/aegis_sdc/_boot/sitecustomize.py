"""Reaches every interpreter under `aegis-sdc run`, and protects it once it has imported PyTorch.

It runs in Pythons of any version and with any packages, so it imports little and never fails.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _protect() -> None:
    import contextlib

    try:
        from aegis_sdc.pytorch import runtime, session
        from aegis_sdc.settings import Settings

        settings = Settings.from_environment()
        session.start_on_first_use(settings)
        runtime.launched = True
        # A worker takes its seat before it can fail, so that its restart finds the seat taken.
        with contextlib.suppress(OSError):
            session.join_job(settings)
    except Exception as error:
        warning = f"aegis-sdc: warning: NOTHING IS BEING CHECKED in {sys.executable}: {error}\n"
        with contextlib.suppress(OSError):
            os.write(2, warning.encode(errors="backslashreplace"))


class _AfterTorchImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (
            finder.find_spec(name, path, target)
            for finder in others
            if hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_protect(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                _protect()

        spec.loader.exec_module = execute_and_protect
        return spec


def _run_hidden_sitecustomize() -> None:
    paths = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", paths)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# What a finding's hook runs is not part of the job.
if "AEGIS_SDC_FINDING" not in os.environ:
    sys.meta_path.insert(0, _AfterTorchImport())
_run_hidden_sitecustomize()
