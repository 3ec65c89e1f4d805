"""Times whole training steps under each guard, interleaved with unprotected ones.

Intervals are taken over launches, because two processes differ by more than their steps do.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import statistics
from pathlib import Path
from typing import Any

import scipy.stats
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from aegis_sdc.settings import Settings
from benchmarks.overhead import chart
from benchmarks.overhead.launch import Plan, growth, launch
from benchmarks.overhead.variant import CONTROL, PEER_FULL, PEER_SAMPLED, UNPROTECTED, Machine
from benchmarks.overhead.workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS)[:-1])
    add("--budgets", nargs="+", default=[Settings.budget, "full"])
    add("--fp32", action="store_true", help="for a CPU without AVX-512, where bf16 is slow")
    add("--no-peer", action="store_true", help="leave sdcguard out")
    add("--launches", type=int, default=5, choices=range(2, 101), metavar="N")
    add("--seconds", type=float, default=10, help="of steps, for each variant in each launch")
    add("--warm-up-seconds", type=float, default=2)
    add("--warm-up-steps", type=int, help="at least; by default 60 on a GPU, and 1 on the CPU")
    add("--memory-steps", type=int, default=10_000, help="of a tiny model; 0 for none")
    add("--core", type=int, default=max(os.sched_getaffinity(0)), help="for a run on the CPU")
    add("--json", type=Path, default=Path("overhead.json"))
    add("--chart", type=Path, default=Path("overhead.svg"))
    return parser.parse_args()


def interval(values: list[float]) -> dict[str, float]:
    margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return {"mean": statistics.mean(values), "margin_95": float(margin)}


def show(workload: str, variants: dict[str, Any]) -> None:
    step = variants[UNPROTECTED]["step seconds"]["mean"]
    columns = (
        "Variant",
        "Overhead",
        "Own estimate",
        "Checked",
        "Other threads",
        "Extra MB",
        "Start-up s",
    )
    table = Table(*columns, title=f"{workload}: {step * 1e3:.1f} ms a step")
    for name, figures in list(variants.items())[1:]:
        mean = {figure: cell["mean"] for figure, cell in figures.items()}
        table.add_row(
            name,
            f"{mean['overhead']:+.2%} ± {figures['overhead']['margin_95']:.2%}",
            f"{mean['own estimate']:.2%}" if "own estimate" in mean else "",
            ", ".join(f"{v:.1%} {k.split()[1]}" for k, v in mean.items() if "checked" in k),
            f"{mean['background']:.2%}",
            f"{mean['extra bytes'] / 1e6:.0f}",
            f"{mean['start-up seconds']:.2f}",
        )
    Console(width=130).print(table)


def main() -> None:
    options = parse()
    # Otherwise glibc returns activations to the system at moments that any extra allocation
    # moves, and the page faults swamp what is measured.
    os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    ours = [UNPROTECTED, CONTROL, *options.budgets]
    # sdcguard checks nothing in fp32.
    peer = importlib.util.find_spec("sdcguard") and not (options.no_peer or options.fp32)
    plan = Plan(
        Machine(options.device, options.core, not options.fp32),
        ours + ([PEER_SAMPLED, PEER_FULL] if peer else []),
        options.budgets[0],
        options.warm_up_seconds,
        # A checkpointed site has all its operators compared until it has matched 50 times.
        options.warm_up_steps or (60 if options.device == "cuda" else 1),
        options.seconds,
    )
    results: dict[str, Any] = {
        "hardware": torch.cuda.get_device_name() if options.device == "cuda" else "one CPU core",
        "torch": torch.__version__,
        "plan": dataclasses.asdict(plan) | {"launches": options.launches},
        "workloads": {},
    }
    for workload in options.workloads:
        phases = [(index + 0.5) / options.launches for index in range(options.launches)]
        runs = [launch(plan, workload, phase) for phase in track(phases, workload, transient=True)]
        results["workloads"][workload] = {
            name: {figure: interval([run[name][figure] for run in runs]) for figure in figures}
            for name, figures in runs[0].items()
        }
        show(workload, results["workloads"][workload])
        options.json.write_text(json.dumps(results, indent=1))
    chart.draw(results, options.chart)
    if steps := options.memory_steps:
        gained = growth(dataclasses.replace(plan, variants=[UNPROTECTED, *options.budgets]), steps)
        print(f"Bytes gained over {steps:,} steps: {gained}")
        results["growth"] = {"steps": steps, "bytes": gained}
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
