"""Injects each case into training under `--budget full`, and waits for the verdict."""

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .cases import CHECKSUM_SITES, SITES, Case
from .misses import first_error
from .operators import OtherFault
from .training import Progress, Recipe, Row, Training, confirmations, guarded

#: The gravest first.
_VERDICTS = ("corruption", "reproducible", "suspect", "unrepeatable")
#: In seconds.
_PAUSE = 0.05
_LOOPBACK = "127.0.0.1"


def _of_all_ranks(report: Row) -> Row:
    reports: list[Any] = [report]
    if dist.is_initialized():
        reports *= dist.get_world_size()
        dist.all_gather_object(reports, report)
    return {
        "injected": sum(each.get("injected", 0) for each in reports),
        "findings": [finding for each in reports for finding in each["findings"]],
    }


def drill(training: Training, case: Case, patience: int) -> Row:
    """Train until the fault is confirmed, or for `patience` steps after it."""
    training.rewind(case.seed + (dist.get_rank() if dist.is_initialized() else 0))
    other = None if case.is_drill else OtherFault(":backward" in case.site, case.step, case.seed)
    spec = case.spec if case.is_drill else None
    fault_step = delay = None
    finite = True
    with guarded(budget="full", inject=spec, attention=SITES[case.site].attention) as guard:
        for step in range(case.step + patience + 1):
            with other or contextlib.nullcontext():
                finite &= math.isfinite(training.differentiate().item())
            training.update()
            report = _of_all_ranks(guard.report())
            if fault_step is None and (other.fired if other else report["injected"]):
                fault_step = step
            if fault_step is not None and confirmations(report):
                delay = step - fault_step
                break
            # The verifier has a thread of its own, which steps of a few milliseconds would outrun.
            time.sleep(_PAUSE if fault_step is not None else 0)
    report = _of_all_ranks(guard.report())
    findings = sorted(report["findings"], key=lambda f: (_VERDICTS.index(f["verdict"]), f["time"]))
    error = None
    # A GPU's kernels need not repeat their bits.
    measurable = case.site in CHECKSUM_SITES and training.device.type == "cpu"
    if measurable and fault_step is not None and not findings:
        error = first_error(training, case, fault_step)
    return dataclasses.asdict(case) | {
        "model": training.recipe.model,
        "precision": training.recipe.precision,
        "fired": fault_step is not None,
        "confirmed": bool(confirmations(report)),
        "verdict": findings[0]["verdict"] if findings else "none",
        "sensor": findings[0]["sensor"] if findings else "none",
        "steps_to_verdict": delay,
        "before_the_fault": any(
            finding["step"] < (math.inf if fault_step is None else fault_step)
            for finding in findings
        ),
        "loss_stayed_finite": finite,
        "missed_error": error,
    }


def _drill_all(recipe: Recipe, device: str, cases: list[Case], patience: int) -> Iterator[Row]:
    training = Training(recipe, device)
    training.remember()
    if dist.is_initialized():
        training.forward = torch.nn.parallel.DistributedDataParallel(training.model)
    return (drill(training, case, patience) for case in cases)


def _rank(rank: int, ranks: int, port: int, recipe: Recipe, device: str, *work: Any) -> None:
    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        device = f"cuda:{torch.cuda.current_device()}"
    store = dist.TCPStore(_LOOPBACK, port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    store.set(f"rows of {rank}", json.dumps(list(_drill_all(recipe, device, *work))))
    dist.destroy_process_group()


def _drill_on_ranks(ranks: int, *work: Any) -> list[Row]:
    store = dist.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.start_processes(_rank, (ranks, store.port, *work), ranks)
    return list(json.loads(store.get("rows of 0")))


def run(
    recipe: Recipe, device: str, cases: list[Case], patience: int, progress: Progress
) -> list[Row]:
    def needs(case: Case) -> tuple[str, str, int]:
        site = SITES[case.site]
        # The fused attention kernels take 16-bit tensors only.
        narrowed = site.attention == "fused" and "16" not in recipe.precision
        return "bf16-mixed" if narrowed else recipe.precision, site.checkpoint, site.ranks

    rows: list[Row] = []
    for (precision, checkpoint, ranks), group in itertools.groupby(sorted(cases, key=needs), needs):
        variant = dataclasses.replace(recipe, precision=precision, checkpoint=checkpoint)
        work = variant, device, list(group), patience
        for row in _drill_all(*work) if ranks == 1 else _drill_on_ranks(ranks, *work):
            rows.append(row)
            if not progress(f"drills, {recipe.model}", len(rows) / len(cases)):
                return rows
    return rows
