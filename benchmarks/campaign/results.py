"""The folder of results: each part's rows as JSON, and the tables and plots made from them."""

import json
from pathlib import Path

from . import plots, soak, summary
from .training import Row

_PARTS = {
    "drills": (summary.drills, plots.drills),
    "sizes": (summary.sizes, plots.sizes),
    "loss": (summary.loss, plots.loss),
    "latency": (summary.latency, plots.latency),
}


def save(folder: Path, part: str, name: str, setup: Row, rows: list[Row]) -> None:
    """Replaces an earlier result of the same name, and leaves the others."""
    (folder / f"{part}-{name}.json").write_text(json.dumps({"setup": setup, "rows": rows}))


def read(folder: Path, part: str) -> list[Row]:
    files = sorted(folder.glob(f"{part}-*.json"))
    return [row for file in files for row in json.loads(file.read_text())["rows"]]


def summarise(folder: Path) -> str:
    tables: summary.Tables = {}
    for part, (tabulate, plot) in _PARTS.items():
        if rows := read(folder, part):
            tables |= tabulate(rows)
            plot(rows).savefig(folder / f"{part}.svg", metadata={"Date": None})
    if rows := soak.read(folder):
        tables |= summary.soak(rows)
    text = summary.to_markdown(tables)
    (folder / "summary.md").write_text(text)
    return text


def false_alarms(folder: Path) -> int:
    early = sum(row["before_the_fault"] for row in read(folder, "drills"))
    early += sum(row["false_alarms"] for row in read(folder, "sizes"))
    return int(early + sum(row["alarms"] for row in soak.read(folder)))
