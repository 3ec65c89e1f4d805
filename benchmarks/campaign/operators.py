"""Watches the matmuls of real training, and spoils the operators that no drill reaches."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

BLOCK = 128

_aten = torch.ops.aten
MATMULS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Matmuls(TorchDispatchMode):
    """Shows `observe` both operands of every matmul."""

    def __init__(self, observe: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in MATMULS:
            self._observe(*args[-2:])
        return func(*args, **(kwargs or {}))


class OtherFault(TorchDispatchMode):
    """Flips one sign in the result of one operator that is neither a matmul nor attention.

    It is entered once per step, and draws the operator among those of the step before.
    """

    def __init__(self, backward: bool, step: int, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fired = False
        self._backward = backward
        self._steps_left = step + 1
        self._random = random.Random(seed)
        self._seen = self._drawn = 0

    def __enter__(self) -> Any:
        self._steps_left -= 1
        self._drawn, self._seen = self._random.randrange(self._seen or 1), 0
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        result = results[0] if isinstance(results, tuple) else results
        if in_backward() == self._backward and _computes(func, result):
            self._seen += 1
            if self._steps_left == 0 and self._seen > self._drawn and not self.fired:
                self._flip(result)
        return results

    def _flip(self, result: torch.Tensor) -> None:
        places = result.nonzero()
        if len(places):
            result[tuple(places[self._random.randrange(len(places))])] *= -1
            self.fired = True


def _computes(func: Any, result: Any) -> bool:
    name = func.name()
    return (
        isinstance(result, torch.Tensor)
        and result.is_floating_point()
        and result.dim() > 0
        and func not in MATMULS
        and not any(word in name for word in ("attention", "empty", "view"))
        and all(each.alias_info is None for each in func._schema.returns)
    )
