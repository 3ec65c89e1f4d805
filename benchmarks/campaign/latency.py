"""How long an intermittent fault goes on before a budgeted guard confirms it."""

import dataclasses
import itertools
import time

from .training import Progress, Recipe, Row, Training, confirmations, guarded


@dataclasses.dataclass(frozen=True)
class Plan:
    budget: str
    #: Healthy steps first, in which the sampling rates settle.
    steps_before: int
    most_steps: int


def _until_confirmed(training: Training, plan: Plan, rate: float, seed: int) -> Row:
    training.rewind(seed)
    # Which calls are sampled depends on the step, so each run starts its fault at another.
    first = plan.steps_before + seed % 8
    spec = f"site=matmul,rate={rate},step={first},value=bit:22,seed={seed}"
    with guarded(budget=plan.budget, inject=spec) as guard:
        for _ in range(first):
            training.step()
        start, steps = time.monotonic(), 0
        while steps < plan.most_steps and not confirmations(guard.report()):
            training.step()
            steps += 1
    report = guard.report()
    matmuls = report["coverage"]["matmul"]
    return {
        "model": training.recipe.model,
        "budget": plan.budget,
        "rate": rate,
        "confirmed": bool(confirmations(report)),
        "steps": steps,
        "seconds": time.monotonic() - start,
        "faults": report["injected"],
        "matmuls_per_step": matmuls["seen"] / report["steps"],
        "sampled_share": matmuls["checked"] / matmuls["seen"],
    }


def run(
    recipe: Recipe,
    device: str,
    plan: Plan,
    rates: list[float],
    runs: int,
    progress: Progress,
) -> list[Row]:
    training = Training(recipe, device)
    training.remember()
    rows: list[Row] = []
    for seed, rate in itertools.product(range(recipe.seed, recipe.seed + runs), rates):
        if not progress("latency", len(rows) / (runs * len(rates))):
            break
        # A seed of its own for each rate, or the rare faults would be among the frequent ones.
        draw = seed * len(rates) + rates.index(rate)
        rows.append(_until_confirmed(training, plan, rate, draw))
    return rows
