"""Draws each workload's overheads with their confidence intervals."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter

from benchmarks.overhead.variant import UNPROTECTED


def draw(results: dict[str, Any], path: Path) -> None:
    workloads = results["workloads"]
    names = [name for name in next(iter(workloads.values())) if name != UNPROTECTED]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 1.4 + 0.6 * len(workloads)), layout="constrained")
    for index, name in enumerate(names):
        cells = [variants[name]["overhead"] for variants in workloads.values()]
        axes.errorbar(
            [100 * cell["mean"] for cell in cells],
            [row + 0.7 * (index / (len(names) - 1) - 0.5) for row in range(len(cells))],
            xerr=[100 * cell["margin_95"] for cell in cells],
            fmt="osD^vP*X"[index % 8],
            markersize=4,
            label=f"aegis-sdc, budget {name}" if name[-1] == "%" or name == "full" else name,
        )
    for row in range(0, len(workloads), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.grid(axis="x", color="0.85")
    axes.set_xlabel(f"Added step time on {results['hardware']}, with 95% intervals")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
