import enum
from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc._native import Guard

class Scaling(enum.Enum):
    NONE = 0
    TENSOR = 1
    LINE = 2
    BLOCK_1X128 = 3
    BLOCK_128X128 = 4

class Split(enum.Enum):
    NONE = 0
    ROWS = 1
    COLUMNS = 2
    DEPTH = 3

class Operator: ...

class Check:
    def keep(self, out: torch.Tensor, /) -> None: ...
    def note_race(self) -> None: ...
    def skip(self, reason: str, /) -> None: ...
    def finish(self, operator: Operator, call: tuple[Any, ...], /) -> None: ...

class Sensor:
    def __init__(self, guard: Guard, /) -> None: ...
    def rests(self, gpu: int, flops: float, /) -> bool: ...
    def begin(
        self, layer: int, pass_: int, gpu: int, over_tokens: bool, width: int, flops: float, /
    ) -> Check | None: ...

def new_operator(name: str, replay: Callable[[tuple[Any, ...]], None], /) -> Operator: ...
def inside() -> bool: ...
def run_inside(
    kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
