"""Turns the rows of each part into tables."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from .training import Row

#: A heading, and rows that all have the same keys.
Tables = dict[str, list[Row]]
_MISSES = 10


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def quantile(values: Sequence[float | None], share: float) -> float:
    """None counts as infinity."""
    ordered = sorted(math.inf if value is None else value for value in values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def _total(rows: list[Row], key: str) -> Any:
    return sum(row[key] for row in rows)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())


def _outcome(rows: list[Row]) -> Row:
    fired = [row for row in rows if row["fired"]]
    caught = [row for row in fired if row["confirmed"]]
    delays = [row["steps_to_verdict"] for row in caught if row["steps_to_verdict"] is not None]
    return {
        "cases": len(rows),
        "fired": len(fired),
        "confirmed": f"{len(caught) / len(fired):.1%}" if fired else "",
        "by": _listed(row["sensor"] for row in caught),
        "the rest": _listed(row["verdict"] for row in fired if not row["confirmed"]),
        "steps, median": statistics.median_low(delays) if delays else "",
        "most": max(delays, default=""),
        "only at exit": len(caught) - len(delays),
        "loss not finite": sum(not row["loss_stayed_finite"] for row in fired),
        "false alarms": _total(rows, "before_the_fault"),
    }


def drills(rows: list[Row]) -> Tables:
    tables = {}
    for run, its in grouped(rows, lambda row: f"{row['model']} in {row['precision']}").items():
        injected = [row for row in its if not row["site"].startswith("other:")]
        for axis in ("site", "value", "shape", "timing"):
            groups = grouped(its if axis == "site" else injected, itemgetter(axis))
            tables[f"Drills in {run}, by {axis}"] = [
                {axis: name} | _outcome(groups[name]) for name in sorted(groups)
            ]
        missed = [
            {axis: row[axis] for axis in ("site", "value", "shape")} | row["missed_error"]
            for row in its
            if row.get("missed_error")
        ]
        missed.sort(key=itemgetter("largest"), reverse=True)
        tables[f"The largest errors missed in {run}, over their tensor's rms"] = missed[:_MISSES]
    return tables


def by_operands(rows: list[Row]) -> dict[str, list[Row]]:
    return grouped(
        rows, lambda row: row["model"] + (", Hopper modelled" if row["modelled"] else "")
    )


def least_sizes(rows: list[Row]) -> dict[str, list[float | None]]:
    pooled: dict[str, list[float | None]] = defaultdict(list)
    for row in rows:
        for name, least in row["least"].items():
            pooled[name] += least
    return pooled


def _sensitivity(rows: list[Row]) -> list[Row]:
    parts = grouped(rows, lambda row: row["product"].split()[0])
    return [
        {"detector": name, "half": quantile(sizes, 0.5), "99%": quantile(sizes, 0.99)}
        | {f"99%, {part}": quantile(least_sizes(its)[name], 0.99) for part, its in parts.items()}
        for name, sizes in least_sizes(rows).items()
    ]


def _at_target(rows: list[Row]) -> Row:
    patterns = sum((Counter(row["missed_patterns"]) for row in rows), Counter[str]())
    return {key: _total(rows, key) for key in ("faults", "flagged", "verified", "confirmed")} | {
        "worst healthy score": max(row["worst_healthy_score"] for row in rows),
        "cancelling pairs missed": patterns["cancelling pair"],
        "swapped rows missed": patterns["swapped rows"],
        "strides missed": patterns["stride"],
    }


def sizes(rows: list[Row]) -> Tables:
    at_target: list[Row] = []
    tables: Tables = {"Faults of the target's size, over the block's rms": at_target}
    for name, its in by_operands(rows).items():
        for target, alike in sorted(grouped(its, itemgetter("target")).items()):
            at_target.append({"operands": name, "size": f"{target:.1%}"} | _at_target(alike))
        tables[f"Least fault flagged, over the block's rms: {name}"] = _sensitivity(its)
    return tables


def loss(rows: list[Row]) -> Tables:
    return {"Watching the loss, by the fault's size over the tensor's rms": rows}


def _until(rows: list[Row], key: str, share: float) -> float:
    return quantile([row[key] if row["confirmed"] else None for row in rows], share)


def latency(rows: list[Row]) -> Tables:
    groups = grouped(rows, itemgetter("model", "budget", "rate"))
    table = [
        {"model": model, "budget": budget, "rate": rate, "runs": len(its)}
        | {
            "confirmed": _total(its, "confirmed"),
            "sampled": f"{_total(its, 'sampled_share') / len(its):.1%}",
            "faults per step": rate * its[0]["matmuls_per_step"],
            "steps, median": _until(its, "steps", 0.5),
            "steps, 90%": _until(its, "steps", 0.9),
            "faults, median": _until(its, "faults", 0.5),
            "seconds, median": _until(its, "seconds", 0.5),
        }
        for (model, budget, rate), its in groups.items()
    ]
    return {"Time to a verdict for an intermittent fault": table}


def _soaked(rows: list[Row]) -> Row:
    checks = sum(sum(row["checks"].values()) for row in rows)
    return {
        "runs": len(rows),
        "steps": _total(rows, "steps"),
        "blocks": _total(rows, "blocks"),
        "whole": f"{_total(rows, 'whole_blocks') / max(_total(rows, 'blocks'), 1):.1%}",
        "checks": checks,
        "to the verifier": _total(rows, "flags"),
        "per check": _total(rows, "flags") / checks,
        "false alarms": _total(rows, "alarms"),
    }


def soak(rows: list[Row]) -> Tables:
    tables = {"Soak": [_soaked(rows)]}
    for axis in ("model", "precision", "optimizer", "checkpoint", "diverged"):
        groups = grouped(rows, itemgetter(axis))
        tables[f"Soak, by {axis}"] = [
            {axis: name} | _soaked(groups[name]) for name in sorted(groups)
        ]
    return tables


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def to_markdown(tables: Tables) -> str:
    sections = []
    for heading, rows in tables.items():
        if rows:
            lines = [rows[0], ["---"] * len(rows[0]), *(map(_cell, row.values()) for row in rows)]
            sections += [f"## {heading}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(sections) + "\n"
