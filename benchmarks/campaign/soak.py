"""Healthy training under `--budget full`, in which every alarm is a false one.

Each run adds one line to a ledger, so a soak can be stopped, resumed, and joined with others.
"""

import dataclasses
import json
import math
import random
import time
from pathlib import Path

import torch

from .operators import BLOCK, Matmuls
from .training import (
    CHECKPOINTS,
    OPTIMIZERS,
    Progress,
    Recipe,
    Row,
    Training,
    alarms,
    guarded,
)

MODELS = (
    *("llama-128", "gpt2-128", "mixtral-128", "llama-512", "llama-long", "llama-short"),
    *("llama-tiny-heads", "neox-tiny-heads"),
)
PRECISIONS = ("bf16", "bf16", "bf16-mixed", "bf16-mixed", "fp16-mixed", "tf32", "fp32", "fp64")
#: One run in four has a learning rate that is far too high.
_HASTE = (1, 1, 1, 1, 1, 1, 100, 10_000)
#: Such a run has nothing left to judge after this many losses in a row that are not finite.
_LOST_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    models: list[str]
    precisions: list[str]
    blocks: float
    #: Of one run.
    seconds: float


def recipe_for(seed: int, plan: Plan) -> Recipe:
    draw = random.Random(seed).choice
    return Recipe(
        plan.models[seed % len(plan.models)],
        draw(plan.precisions),
        draw([*OPTIMIZERS, "adamw"]),
        draw(CHECKPOINTS),
        draw(_HASTE),
        seed,
    )


def _step_and_measure(training: Training) -> tuple[float, float]:
    """The loss of one step, and the share of its matmuls' blocks that are whole."""
    whole = every = 0

    def count(a: torch.Tensor, b: torch.Tensor) -> None:
        nonlocal whole, every
        batch, rows, cols = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1]
        whole += batch * (rows // BLOCK) * (cols // BLOCK)
        every += batch * math.ceil(rows / BLOCK) * math.ceil(cols / BLOCK)

    with Matmuls(count):
        loss = training.step()
    return loss, whole / every


def run_one(recipe: Recipe, device: str, seconds: float) -> Row:
    training = Training(recipe, device)
    clock = time.process_time if training.device.type == "cpu" else time.monotonic
    start = clock()
    with guarded(budget="full") as guard:
        first, whole_share = _step_and_measure(training)
        losses = [first]
        while clock() < start + seconds and any(map(math.isfinite, losses[-_LOST_STEPS:])):
            losses.append(training.step())
    report = guard.report()
    coverage = report["coverage"]
    blocks = coverage["matmul"]["blocks"] - coverage["matmul"]["non_finite_blocks"]
    dropped = sum(row["dropped_flags"] for row in coverage.values())
    return dataclasses.asdict(recipe) | {
        "device": device,
        "torch": torch.__version__,
        "seconds": round(clock() - start, 2),
        "steps": len(losses),
        "diverged": not losses[-1] < 1.5 * first,
        "blocks": blocks,
        "whole_blocks": round(blocks * whole_share),
        "checks": {sensor: row["checked"] for sensor, row in coverage.items()},
        "routes": coverage["matmul"]["routes"],
        "flags": report["dismissed"] + report["unsettled"] + dropped + len(alarms(report)),
        "dismissed": report["dismissed"],
        "alarms": len(alarms(report)),
        "findings": [finding["message"] for finding in report["findings"][:3]],
        "warnings": report["warnings"],
    }


def read(folder: Path) -> list[Row]:
    lines = [line for ledger in sorted(folder.glob("soak*.jsonl")) for line in ledger.open()]
    # A kill may have cut a line off.
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]


def run(folder: Path, device: str, plan: Plan, seed: int, progress: Progress) -> None:
    """Add runs until the ledgers in `folder` hold the plan's blocks, with seeds that none has."""
    while True:
        rows = read(folder)
        share = sum(row["blocks"] for row in rows) / plan.blocks
        if not progress("soak", min(share, 1)) or share >= 1:
            return
        taken = {row["seed"] for row in rows}
        while seed in taken:
            seed += 1
        row = run_one(recipe_for(seed, plan), device, plan.seconds)
        with (folder / "soak.jsonl").open("a") as ledger:
            ledger.write("\n" + json.dumps(row) + "\n")
