"""One launch: a fresh process for each variant, stepped through rounds."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.overhead.variant import PEER_FULL, PEER_SAMPLED, UNPROTECTED, Machine, Step, Variant

#: Steps that are short are taken several at a time, to fill this many seconds.
ROUND_SECONDS = 0.2
FIRST_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    machine: Machine
    #: The unprotected one comes first.
    variants: Sequence[str]
    #: The budget whose coverage the peer is given.
    first_budget: str
    warm_up_seconds: float
    warm_up_steps: int
    seconds: float


@contextlib.contextmanager
def started(plan: Plan, workload: str) -> Iterator[dict[str, Variant]]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(contextlib.closing(Variant(name, workload, plan.machine)))
            for name in plan.variants
        }


def take_round(
    plan: Plan, variants: dict[str, Variant], turn: int, steps: int, *, peer_checks: bool = True
) -> dict[str, Step]:
    """On the CPU the variants step together on one core, so the scheduler interleaves them
    and all meet the same drift. On a GPU they take turns."""
    names = list(variants)
    names = names[turn % len(names) :] + names[: turn % len(names)]
    results: dict[str, Step] = {}
    for group in [names] if plan.machine.device == "cpu" else [[name] for name in names]:
        for name in group:
            variants[name].begin(steps, peer_checks=peer_checks)
        results |= {name: variants[name].result() for name in group}
    _require_unchanged(plan, results, first=turn == 0)
    return results


def _require_unchanged(plan: Plan, results: dict[str, Step], *, first: bool) -> None:
    losses = {name: step.loss for name, step in results.items() if step.report}
    # A GPU's atomic additions make even unprotected runs differ from the second step on.
    if (plan.machine.device == "cpu" or first) and set(losses.values()) != {
        results[UNPROTECTED].loss
    }:
        raise SystemExit(f"checking changed the loss from {results[UNPROTECTED].loss}: {losses}")
    if findings := [f for step in results.values() if step.report for f in step.report["findings"]]:
        raise SystemExit(f"healthy training had a finding: {findings[0]['message']}")


def _between(before: dict[str, Any], after: dict[str, Any]) -> dict[str, float]:
    """What a guard says that it checked and cost between two of its reports."""
    figures = {}
    for sensor, row in after["coverage"].items():
        old = before["coverage"].get(sensor, {"work_seen": 0, "work_checked": 0})
        if seen := row["work_seen"] - old["work_seen"]:
            figures[f"checked {sensor}"] = (row["work_checked"] - old["work_checked"]) / seen
    spent = {name: after["cost"][name] - before["cost"][name] for name in after["cost"]}
    elapsed = spent.pop("elapsed")
    del spent["share"]
    figures |= {f"own {name}": seconds / elapsed for name, seconds in spent.items()}
    return figures | {"own estimate": sum(spent.values()) / elapsed}


def launch(plan: Plan, workload: str, phase: float) -> dict[str, dict[str, float]]:
    """Each variant's figures. `phase`, from 0 to 1, shifts the steps that the peer checks."""
    with started(plan, workload) as variants:
        first = [take_round(plan, variants, turn, 1) for turn in range(FIRST_STEPS)]
        step_seconds = first[-1][UNPROTECTED].seconds
        steps = math.ceil(ROUND_SECONDS / step_seconds)
        # The peer has nothing to learn, and is slow.
        ours = {name: v for name, v in variants.items() if name not in (PEER_FULL, PEER_SAMPLED)}
        warm_up = max(math.ceil(plan.warm_up_seconds / step_seconds), plan.warm_up_steps)
        before = take_round(plan, ours, 1, warm_up)
        rounds: list[dict[str, Step]] = []
        share, peer_rounds = 0.0, 0
        for turn in range(1, 1 + math.ceil(plan.seconds / (steps * step_seconds))):
            due = share * turn + phase >= peer_rounds + 1
            peer_rounds += due
            rounds.append(take_round(plan, variants, turn, steps, peer_checks=due))
            reports = before[plan.first_budget].report, rounds[-1][plan.first_budget].report
            share = _between(reports[0] or {}, reports[1] or {}).get("checked matmul", 0)

    def extra(name: str, series: list[dict[str, Step]]) -> float:
        return sum(results[name].seconds - results[UNPROTECTED].seconds for results in series)

    base = sum(results[UNPROTECTED].seconds for results in rounds)
    figures = {UNPROTECTED: {"step seconds": base / len(rounds) / steps}}
    for name in plan.variants[1:]:
        last = rounds[-1][name]
        figures[name] = {
            "overhead": extra(name, rounds) / base,
            "background": statistics.mean(
                results[name].background - results[UNPROTECTED].background for results in rounds
            ),
            "extra bytes": last.peak_bytes - rounds[-1][UNPROTECTED].peak_bytes,
            "start-up seconds": last.start_seconds + extra(name, first),
        }
        if last.report:
            figures[name] |= _between(before[name].report or {}, last.report)
    return figures


def growth(plan: Plan, steps: int) -> dict[str, int]:
    """The bytes that each variant's peak gains over many steps, after a tenth as many."""
    with started(plan, "tiny") as variants:
        before = take_round(plan, variants, 1, steps // 10)
        after = take_round(plan, variants, 2, steps)
    return {name: after[name].peak_bytes - before[name].peak_bytes for name in plan.variants}
