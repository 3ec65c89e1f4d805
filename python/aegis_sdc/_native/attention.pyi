from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc._native import Guard
from aegis_sdc._native.offline import Bench

class Rule:
    scale: float
    softcap: float
    left: int
    right: int
    align_ends: bool
    dropout: bool
    lse_gradient: bool
    opaque: bool

class Hook:
    def __init__(self, guard: Guard, replay: Callable[[str, list[Any], Rule], None], /) -> None: ...
    def after_forward(self, op: str, out: torch.Tensor, /) -> None: ...
    def after_backward(
        self, op: str, tensors: tuple[Any, ...], rule: Rule, own_forward: bool, layer: int, /
    ) -> None: ...
    def rests(self, tensor: torch.Tensor, backward: bool, /) -> bool: ...
    def count_unchecked(self, reason: str, /) -> None: ...

def lend_kernel(bench: Bench, kernel: Callable[[str, list[Any], Rule], None], /) -> None: ...
def inside() -> bool: ...
def run_inside(
    kernel: Callable[..., Any], keyset: object, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
def residuals(tensors: tuple[Any, ...], rule: Rule, /) -> list[float]: ...
