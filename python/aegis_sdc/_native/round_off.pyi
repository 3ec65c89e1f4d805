import enum

import torch

class Unit(enum.Enum):
    CPU = ...
    HOPPER = ...

def accumulate_as_hopper(
    a: torch.Tensor, b: torch.Tensor, accumulator: torch.Tensor, /
) -> None: ...
def scores(
    unit: Unit, a: torch.Tensor, b: torch.Tensor, accumulator: torch.Tensor, draw: int, /
) -> list[float]: ...
