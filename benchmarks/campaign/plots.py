"""One figure for each part that has a shape to show."""

from operator import itemgetter

import matplotlib
from matplotlib.figure import Figure

from .summary import by_operands, grouped, least_sizes
from .training import Row

matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "campaign"})

_STYLES = {
    "ours": ("black", "-"),
    "ours, best threshold": ("black", ":"),
    "row, fp32": ("#0072b2", "-"),
    "row and column, fp32": ("#0072b2", ":"),
    "row, bf16": ("#d55e00", "-"),
    "row and column, bf16": ("#d55e00", ":"),
    "sdcguard": ("#009e73", "-"),
}


def sizes(rows: list[Row]) -> Figure:
    groups = by_operands(rows)
    curves = {name: least_sizes(its) for name, its in groups.items()}
    figure = Figure((8, 0.6 + 2 * len(curves)), layout="constrained")
    for number, (operands, detectors) in enumerate(curves.items()):
        axes = figure.add_subplot(len(curves), 1, number + 1, xscale="log", title=operands)
        for name, least in detectors.items():
            steps = sorted({size for size in least if size is not None} | {1e-5, 1e2})
            shares = [
                sum(s is not None and s <= step for s in least) / len(least) for step in steps
            ]
            color, line = _STYLES[name]
            axes.plot(steps, shares, color=color, linestyle=line, label=name)
        axes.set(xlim=(1e-5, 1e2), ylabel="Share caught")
        axes.grid(alpha=0.3)
        if number == 0:
            figure.legend(loc="outside right upper", frameon=False)
    figure.supxlabel("Error in one element, over the rms of its block", fontsize=9)
    return figure


def loss(rows: list[Row]) -> Figure:
    figure = Figure((8, 2.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", ylim=(-0.05, 1.05), ylabel="Share caught")
    for model, its in grouped(rows, itemgetter("model")).items():
        shares = [row["caught"] / row["faults"] for row in its]
        axes.plot([float(row["size"]) for row in its], shares, "o-", label=model)
    axes.set(title="Watching the loss", xlabel="Error in one element, over the rms of its tensor")
    axes.legend(frameon=False)
    return figure


def drills(rows: list[Row]) -> Figure:
    """The confirmed share by site and value, over all models, shapes and timings."""
    cells = grouped((row for row in rows if row["fired"]), itemgetter("site", "value"))
    sites, values = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
    figure = Figure((8, 1.2 + 0.24 * len(sites)), layout="constrained")
    axes = figure.add_subplot(title="Confirmed faults, in per cent")
    shares = [[float("nan")] * len(values) for _ in sites]
    for (site, value), its in cells.items():
        row, col = sites.index(site), values.index(value)
        shares[row][col] = share = sum(each["confirmed"] for each in its) / len(its)
        axes.text(col, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=8)
    axes.imshow(shares, cmap="RdYlBu", vmin=-0.25, vmax=1.25, aspect="auto", interpolation="none")
    axes.set_xticks(range(len(values)), values, rotation=45, ha="right")
    axes.set_yticks(range(len(sites)), sites)
    return figure


def latency(rows: list[Row]) -> Figure:
    figure = Figure((8, 2.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Steps", ylabel="Share of runs confirmed")
    for (model, budget, rate), its in grouped(rows, itemgetter("model", "budget", "rate")).items():
        steps = [1, *sorted(row["steps"] for row in its if row["confirmed"])]
        shares = [count / len(its) for count in range(len(steps))]
        axes.step(steps, shares, where="post", label=f"{model} at {budget}, rate {rate:g}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
