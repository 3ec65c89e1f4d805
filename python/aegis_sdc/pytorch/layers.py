"""Names the layer and the pass of the operator that is running, without any hook on modules."""

import os
import sys
import weakref
from types import CodeType, FrameType
from typing import Any

import torch

from aegis_sdc import _native

#: The values of the library's `Pass`.
FORWARD, RECOMPUTE, BACKWARD = range(3)

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_NODES_REMEMBERED = 1 << 17
_LINES_REMEMBERED = 1 << 14

_C: Any = torch._C
_current_node = _C._current_autograd_node
_next_node_number = _C._autograd._get_sequence_nr


class Layers:
    """A forward operator belongs to the innermost module on the stack, or else to its line of code.

    A backward operator belongs to the forward one that made its autograd node.
    """

    def __init__(self, guard: _native.Guard) -> None:
        self._guard = guard
        self._modules: dict[int, tuple[int, str, weakref.ref[torch.nn.Module]]] = {}
        self._lines: dict[tuple[CodeType, int], int] = {}
        self._names = {0: ""}
        self._node_numbers = [-1] * _NODES_REMEMBERED
        self._node_layers = [0] * _NODES_REMEMBERED

    def locate(self) -> tuple[int, int]:
        node = _current_node()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not _MODULE_CALL:
            frame = None if frame.f_code is _ENGINE_CALL else frame.f_back

        if frame is not None:
            known = self._modules.get(id(frame.f_locals["self"]))
            layer = self._name_modules(frame) if known is None else known[0]
        elif node is not None and not torch.is_grad_enabled():
            number = node._sequence_nr()
            slot = number % _NODES_REMEMBERED
            return self._node_layers[slot] if self._node_numbers[slot] == number else 0, BACKWARD
        else:
            layer = self._name_line()

        # Autograd has just made this operator's node, unless it needs none.
        number = _next_node_number() - 1
        slot = number % _NODES_REMEMBERED
        if self._node_numbers[slot] != number:
            self._node_numbers[slot], self._node_layers[slot] = number, layer
        return layer, FORWARD if node is None else RECOMPUTE

    def modules(self) -> list[tuple[str, torch.nn.Module]]:
        """Those that have been named so far, with their names."""
        known = [(name, module()) for _, name, module in list(self._modules.values())]
        return [(name, module) for name, module in known if module is not None]

    def _name_modules(self, innermost: FrameType) -> int:
        """Name every module under the outermost one on the stack that has no name yet."""
        stack = []
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                stack.append(frame.f_locals["self"])
            frame = frame.f_back
        name = ""
        for root in reversed(stack):
            if id(root) not in self._modules:
                prefix = name and f"{name}.{type(root).__name__}"
                self._name_tree(root, prefix)
            name = self._modules[id(root)][1]
        return self._modules[id(stack[0])][0]

    def _name_tree(self, module: torch.nn.Module, path: str) -> None:
        """Gives the names of `named_modules()`, which fails on a module that has no hash."""
        key, modules = id(module), self._modules
        if key in modules:
            return
        name = path or type(module).__name__
        modules[key] = (
            self._layer(name),
            name,
            weakref.ref(module, lambda _: modules.pop(key, None)),
        )
        for label, child in list(vars(module).get("_modules", {}).items()):
            if isinstance(child, torch.nn.Module):
                self._name_tree(child, f"{path}.{label}" if path else label)

    def _name_line(self) -> int:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
            frame = frame.f_back
        key = frame.f_code, frame.f_lasti
        if (layer := self._lines.get(key)) is None:
            if len(self._lines) >= _LINES_REMEMBERED:
                self._lines.clear()
            file = os.path.basename(frame.f_code.co_filename)
            layer = self._lines[key] = self._layer(f"{file}:{frame.f_lineno}")
        return layer

    def _layer(self, name: str) -> int:
        layer = self._guard.layer(name.encode(errors="replace"))
        self._names.setdefault(layer, name)
        return layer

    def part_of(self, layer: int, suffix: str) -> int:
        """The layer whose name is that one's, continued."""
        return self._layer((self._names[layer] + suffix).lstrip(". ")) if suffix else layer
