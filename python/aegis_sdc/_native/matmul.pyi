from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc._native import Guard

class Form:
    def __init__(self, op: str, rank: int, has_addend: bool, in_place: bool, /) -> None: ...

class Hook:
    def __init__(
        self,
        session: object,
        guard: Guard,
        own_kernel: Callable[..., None],
        new_output: Callable[..., torch.Tensor | None],
        /,
    ) -> None: ...
    def count_unchecked(self, reason: str, /) -> None: ...

class Kernel:
    def __init__(
        self,
        form: Form,
        runtime: dict[str, Any],
        current_hook: Callable[[], Hook | None],
        original: Callable[..., Any],
        /,
    ) -> None: ...
    def __call__(self, keyset: object, *args: Any, **kwargs: Any) -> Any: ...
