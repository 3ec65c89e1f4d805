"""Wraps functions of packages that the program may import at any time, or never."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def wrap_on_import(module_name: str, name: str, wrap: Wrap) -> None:
    """Replace `name`, a function or `Class.method`, by `wrap(function)`, if the module has it."""
    patch = functools.partial(_replace, name, wrap)
    if (module := sys.modules.get(module_name)) is not None:
        patch(module)
        return
    _waiting.setdefault(module_name, []).append(patch)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _replace(name: str, wrap: Wrap, module: ModuleType) -> None:
    class_name, _, name = name.rpartition(".")
    owner = vars(module).get(class_name) if class_name else module
    if (original := getattr(owner, name, None)) is None:
        return
    wrapper = functools.wraps(original)(wrap(original))
    setattr(owner, name, wrapper)
    if class_name or not hasattr(original, "__code__"):
        return
    # Modules that were imported earlier hold the function under the same name.
    for other in list(sys.modules.values()):
        if type(other) is ModuleType and vars(other).get(name) is original:
            vars(other)[name] = wrapper


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        # Another finder may in turn ask all the others.
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self._searching.discard(name)
        # Other kinds of loader serve many modules.
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            loader: Any = spec.loader
            loader.exec_module = functools.partial(_execute_and_patch, name, loader.exec_module)
        return spec


def _execute_and_patch(name: str, execute: Function, module: ModuleType) -> None:
    execute(module)
    for patch in _waiting.pop(name, ()):
        patch(module)


_FINDER = _Finder()
