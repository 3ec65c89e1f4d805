"""The baseline that every job has: a loss that is not finite, or that jumps."""

import math
import statistics

from .training import Progress, Recipe, Row, Training, guarded

SIZES = (1.0, 1e2, 1e4, 1e8, 1e16, 1e24, 1e32, 1e38)
_WARM_UP = 60
_BEFORE = 3
_AFTER = 4


def _jump(training: Training, seed: int, size: float | None) -> float:
    """How far the loss rises, from the step of the fault on, above its median before."""
    training.rewind(seed)
    spec = f"site=matmul,step={_BEFORE},value=add:{size},seed={seed}" if size else None
    with guarded(inject=spec):
        losses = [training.step() for _ in range(_BEFORE + 1 + _AFTER)]
    if not all(map(math.isfinite, losses)):
        return math.inf
    return max(losses[_BEFORE:]) - statistics.median(losses[:_BEFORE])


def run(recipe: Recipe, device: str, runs: int, progress: Progress) -> list[Row]:
    training = Training(recipe, device)
    for _ in range(_WARM_UP):
        training.step()
    training.remember()
    seeds = range(recipe.seed, recipe.seed + runs)
    threshold = max(_jump(training, each, None) for each in seeds)
    rows: list[Row] = []
    for size in SIZES:
        if not progress("loss watch", len(rows) / len(SIZES)):
            break
        caught = sum(_jump(training, each, size) > threshold for each in seeds)
        rows.append({"model": recipe.model, "size": size, "faults": runs, "caught": caught})
    return rows
