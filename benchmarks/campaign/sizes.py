"""The smallest fault that each detector catches, as a share of the rms of the fault's block."""

import bisect
import dataclasses
import functools
import random
from collections import Counter

import torch

from .detectors import BlockChecksum, Detector, baselines
from .operators import BLOCK
from .products import Place, Product, accumulate, capture, draw_places, unit_for
from .training import Progress, Recipe, Row, Training, alarms, confirmations, guarded

#: One step of bf16.
TARGET = 0.004
#: Four to an octave, from 1e-6 to 1e3.
SIZES = [TARGET * 2 ** (step / 4) for step in range(-48, 73)]
OURS = "ours"
OURS_TUNED = "ours, best threshold"
#: The library's search starts here, and takes every place that it confirms out of the search.
_LEAST_FOR_LIBRARY = 1e-4


@dataclasses.dataclass(frozen=True)
class Plan:
    steps_before: int
    batches: int
    per_shape: int
    places: int
    modelled: bool
    #: Without them, only the library is tried, and only at `TARGET`.
    curves: bool


def _least_flagged(detector: Detector, place: Place) -> float | None:
    index = bisect.bisect_left(SIZES, True, key=functools.partial(detector.flags, place))
    return SIZES[index] if index < len(SIZES) else None


def _confirmed(places: dict[int, Place], size: float) -> tuple[set[int], Row]:
    """Multiplies each place's block in the step of that number, with a drill's fault in it."""
    with guarded(budget="full", inject=f"site=matmul,rate=1,value=add:{size}") as guard:
        for step in range(max(places) + 1):
            if place := places.get(step):
                # A GPU fuses only large calls. Copies of the block keep the rms that of the block.
                copies = 16 if place.a.is_cuda else 1
                torch.mm(_repeated(place.a, copies), _repeated(place.b.T, copies).T)
                guard.verify()
            guard.step()
    report = guard.report()
    return {finding["step"] for finding in confirmations(report)}, report


def _repeated(rows: torch.Tensor, copies: int) -> torch.Tensor:
    return rows.repeat(copies, 1) if rows.stride(1) == 1 else rows.T.repeat(1, copies).T


def _least_confirmed(places: list[Place]) -> list[float | None]:
    least: list[float | None] = [None] * len(places)
    for size in SIZES[bisect.bisect(SIZES, _LEAST_FOR_LIBRARY) :]:
        if not (left := {n: place for n, place in enumerate(places) if least[n] is None}):
            break
        for number in _confirmed(left, size)[0]:
            least[number] = size
    return least


def _through_the_library(products: list[Product], places: list[Place], search: bool) -> Row:
    with guarded(budget="full") as guard:
        for product in products:
            torch.mm(product.a, product.b)
    healthy = guard.report()
    confirmed, report = _confirmed(dict(enumerate(places)), TARGET)
    return {
        "healthy_flags": healthy["dismissed"] + healthy["unsettled"] + len(alarms(healthy)),
        "routes": Counter(healthy["coverage"]["matmul"]["routes"])
        + Counter(report["coverage"]["matmul"]["routes"]),
        "caught_at_target": len(confirmed),
        "least": {OURS: _least_confirmed(places)} if search else {},
    }


def _through_the_scores(checksum: BlockChecksum, places: list[Place]) -> Row:
    return {
        "healthy_flags": int(checksum.worst_healthy > 1),
        "caught_at_target": sum(checksum.flags(place, TARGET) for place in places),
        "least": {OURS: [_least_flagged(checksum, place) for place in places]},
    }


def _patterns(checksum: BlockChecksum, places: list[Place], draw: random.Random) -> Row:
    """How many are flagged of the faults that a plain sum cannot see."""
    pairs = swaps = 0
    for place in places:
        row = place.inside[0]
        other_row, other_col = (
            (at + draw.randrange(1, side)) % side
            for at, side in zip(place.inside, place.block.shape, strict=True)
        )
        pair = place.spoilt(1)
        pair[row, other_col] -= place.unit
        pairs += checksum.flags_block(place, pair)
        swapped = place.block.clone()
        swapped[[row, other_row]] = place.block[[other_row, row]]
        swaps += checksum.flags_block(place, swapped)
    return {"cancelling pair": pairs, "swapped rows": swaps}


def measure(products: list[Product], plan: Plan, draw: random.Random) -> Row:
    """`products` are one operator on several batches. The faults go into the last."""
    if plan.modelled and products[0].part != "wgrad":
        products = [dataclasses.replace(each, a=each.a[:BLOCK]) for each in products]
    unit = unit_for(products[0].a.device, plan.modelled)
    detectors = baselines() if plan.curves else {}
    shipped = None if unit is None else BlockChecksum(unit, threshold=1)
    if unit is not None and plan.curves:
        detectors[OURS_TUNED] = BlockChecksum(unit)
    for product in products:
        accumulator = accumulate(product, unit)
        for detector in (*detectors.values(), shipped):
            if detector is not None:
                detector.learn(product, accumulator)
    places = draw_places(product, accumulator, plan.places, draw)
    if plan.modelled and shipped is not None:
        row = _through_the_scores(shipped, places)
    else:
        row = _through_the_library(products, places, plan.curves)
    for name, detector in detectors.items():
        row["least"][name] = [_least_flagged(detector, place) for place in places]
    if shipped is not None:
        row |= {
            "worst_healthy_score": shipped.worst_healthy,
            "patterns": _patterns(shipped, places, draw),
        }
    return {"product": product.name, "depth": product.a.shape[1], "faults": len(places)} | row


def run(model: str, device: str, plan: Plan, seed: int, progress: Progress) -> list[Row]:
    training = Training(Recipe(model, seed=seed, haste=0.05), device)
    for _ in range(plan.steps_before):
        training.step()
    operators = capture(training, plan.batches, plan.per_shape)
    del training
    draw = random.Random(seed)
    rows: list[Row] = []
    while len(rows) < len(operators) and progress(f"sizes, {model}", len(rows) / len(operators)):
        row = measure(operators[len(rows)], plan, draw)
        rows.append({"model": model, "modelled": plan.modelled} | row)
    return rows
