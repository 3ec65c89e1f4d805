"""How large the fault of a missed drill was. A spec does not say: a bit of a zero is nothing."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .cases import Case
from .operators import MATMULS
from .training import Row, Training, guarded


class _Results(TorchDispatchMode):
    """Keeps a copy of what each matmul and attention call returns."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func in MATMULS or "attention" in func.name():
            self.tensors += map(torch.clone, results if isinstance(results, tuple) else [results])
        return results


def _results_of(training: Training, seed: int, step: int, spec: str | None) -> list[torch.Tensor]:
    training.rewind(seed)
    results = _Results()
    with guarded(budget="full", inject=spec):
        for _ in range(step):
            training.step()
        with results:
            training.step()
    return results.tensors


def first_error(training: Training, case: Case, step: int) -> Row:
    """Trains up to the fault's `step` without it and with it, so training must repeat its bits.

    Sizes are over the rms of the right tensor. There are none if rounding removed the fault.
    """
    runs = (_results_of(training, case.seed, step, spec) for spec in (None, case.spec))
    for right, wrong in zip(*runs, strict=True):
        if not right.equal(wrong):
            errors = (wrong.double() - right) / right.double().square().mean().sqrt()
            return {
                "elements": int(errors.count_nonzero()),
                "largest": errors.abs().max().item(),
                "norm": errors.norm().item(),
            }
    return {"elements": 0, "largest": 0.0, "norm": 0.0}
