"""The smallest fault that each detector catches, as a share of the rms of the fault's block."""

import bisect
import dataclasses
import functools
import random

import torch

from aegis_sdc._native import round_off

from .detectors import BlockChecksum, Detector, baselines
from .models import MODELS
from .operators import BLOCK
from .products import Place, Product, accumulate, capture, draw_places, unit_for
from .training import (
    PRECISIONS,
    Progress,
    Recipe,
    Row,
    Training,
    alarms,
    best_precision,
    confirmations,
    guarded,
)

#: One step of bf16.
_TARGET = 0.004
#: A tensor core's round-off grows with K, so past this depth a GPU has a target of its own.
_DEEP = 4096
_DEEP_TARGET = 0.015
#: Four to an octave, from 1e-6 to 1e3.
SIZES = [_TARGET * 2 ** (step / 4) for step in range(-48, 73)]
OURS = "ours"
OURS_TUNED = "ours, best threshold"
#: A GPU fuses only calls that fill it. Copies of a block along both sides keep its rms.
_COPIES_ON_A_GPU = 14
_STRIDE = 37


@dataclasses.dataclass(frozen=True)
class Plan:
    steps_before: int
    batches: int
    per_shape: int
    #: Faults in each matmul: for the curves, and through the verifier at the target's size.
    places: int
    verified: int
    modelled: bool


def _least_flagged(detector: Detector, place: Place) -> float | None:
    index = bisect.bisect_left(SIZES, True, key=functools.partial(detector.flags, place))
    return SIZES[index] if index < len(SIZES) else None


def _repeated(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    copies = 1 if device.type == "cpu" else _COPIES_ON_A_GPU
    # Where bf16 hides its accumulators, the same values in fp32 show them.
    rows = rows.to(device, PRECISIONS[best_precision(device.type)][0])
    return rows.repeat(copies, 1) if rows.stride(1) == 1 else rows.T.repeat(1, copies).T


def _confirmed(places: list[Place], size: float, device: torch.device) -> Row:
    """Multiplies one place's block in each step, with a drill's fault in it."""
    if not places:
        return {"verified": 0, "confirmed": 0, "false_alarms": 0}
    spec = f"site=matmul,rate=1,step=1,value=add:{size}"
    with guarded(budget="full", inject=spec) as guard:
        # The healthy first step tries the routes.
        for step_places in (places, *([place] for place in places)):
            for place in step_places:
                torch.mm(_repeated(place.a, device), _repeated(place.b.T, device).T)
                guard.verify()
            guard.step()
    report = guard.report()
    return {
        "verified": len(places),
        "confirmed": len({finding["step"] for finding in confirmations(report)} - {0}),
        "false_alarms": sum(finding["step"] == 0 for finding in alarms(report)),
        "routes": report["coverage"]["matmul"]["routes"],
    }


def _patterns(
    checksum: BlockChecksum, places: list[Place], size: float, draw: random.Random
) -> Row:
    """How many are missed of the faults in several elements, whose errors may cancel in a sum."""
    pairs = swaps = strides = 0
    for place in places:
        row = place.inside[0]
        other_row, other_col = (
            (at + draw.randrange(1, side)) % side
            for at, side in zip(place.inside, place.block.shape, strict=True)
        )
        pair = place.spoilt(1)
        pair[row, other_col] -= place.unit
        pairs += not checksum.flags_block(place, pair)
        swapped = place.block.clone()
        swapped[[row, other_row]] = place.block[[other_row, row]]
        swaps += not (swapped.equal(place.block) or checksum.flags_block(place, swapped))
        strided = place.block.clone()
        strided.view(-1)[draw.randrange(_STRIDE) :: _STRIDE] += size * place.unit
        strides += not checksum.flags_block(place, strided)
    return {"cancelling pair": pairs, "swapped rows": swaps, "stride": strides}


def measure(products: list[Product], plan: Plan, draw: random.Random) -> Row:
    """`products` are one operator on several batches. The faults go into the last."""
    if plan.modelled:
        # The model is slow, so it gets one band of blocks.
        first = BLOCK * draw.randrange(max(len(products[0].a) // BLOCK, 1))
        products = [dataclasses.replace(each, a=each.a[first : first + BLOCK]) for each in products]
    device, depth = products[0].a.device, products[0].a.shape[1]
    unit = unit_for(device, plan.modelled)
    target = _DEEP_TARGET if unit == round_off.Unit.HOPPER and depth > _DEEP else _TARGET
    shipped = BlockChecksum(unit)
    detectors = {OURS: shipped, OURS_TUNED: BlockChecksum(unit, tuned=True)} | baselines(
        columns=not plan.modelled
    )
    for product in products:
        accumulator = accumulate(product, plan.modelled)
        for detector in detectors.values():
            detector.learn(product, accumulator)
    places = draw_places(product, accumulator, plan.places, draw)
    verified = draw_places(product, accumulator, 0 if plan.modelled else plan.verified, draw)
    return {
        "product": product.name,
        "depth": depth,
        "target": target,
        "faults": len(places),
        "flagged": sum(shipped.flags(place, target) for place in places),
        "worst_healthy_score": shipped.worst_healthy,
        "missed_patterns": _patterns(shipped, places, target, draw),
        "least": {
            name: [_least_flagged(detector, place) for place in places]
            for name, detector in detectors.items()
        },
    } | _confirmed(verified, target, device)


def run(recipe: Recipe, device: str, plan: Plan, progress: Progress) -> list[Row]:
    training = Training(dataclasses.replace(recipe, haste=0.05), device)
    for _ in range(plan.steps_before):
        training.step()
    if plan.modelled:
        training.sequences = MODELS[recipe.model].batch[1]
    operators = capture(training, plan.batches, plan.per_shape)
    del training
    model, draw = recipe.model, random.Random(recipe.seed)
    rows: list[Row] = []
    while len(rows) < len(operators) and progress(f"sizes, {model}", len(rows) / len(operators)):
        row = measure(operators[len(rows)], plan, draw)
        rows.append({"model": model, "modelled": plan.modelled} | row)
    return rows
