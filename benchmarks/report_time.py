"""Times `aegis-sdc report` over a generated run of 16,384 ranks, and prints JSON."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "tests/fixtures/format-1/attempt-0"
RANKS = 16384
FAULTY_RANK = 9001
ROUNDS = 3


def write_run(directory: Path) -> None:
    """Every rank has a GPU of its own, three sensors and a findings file."""
    folder = directory / "attempt-0"
    folder.mkdir(parents=True)
    state, finding = (
        json.loads(next(FIXTURE.glob(pattern)).read_text()) for pattern in ("*.json", "*.jsonl")
    )
    coverage = state["counts"]["coverage"]
    coverage["attention"] = coverage["recompute"] = coverage["matmul"]
    for rank in range(RANKS):
        hardware = {"model": "GPU", "uuid": f"GPU-{rank:032x}", "pci_bus_id": f"{rank % 8}:00.0"}
        device = {"device": f"cuda:{rank % 8}", "hardware": hardware}
        own = {"rank": rank, "host": f"node{rank // 8}", "process": f"rank{rank}"}
        record = state | own | {"devices": [device]}
        (folder / f"rank{rank}.state.json").write_text(json.dumps(record))
        found = json.dumps(finding | own | device) if rank == FAULTY_RANK else ""
        (folder / f"rank{rank}.findings.jsonl").write_text(found)


def time_report(directory: Path, form: str) -> tuple[float, float]:
    """CPU time and wall time."""
    page = directory / "page.html"
    options = {"summary": [], "json": ["--json"], "html": ["--html", str(page)]}[form]
    line = [sys.executable, "-m", "aegis_sdc", "report", str(directory), *options]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    text = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    if form == "json" and len(json.loads(text)["processes"]) != RANKS:
        raise RuntimeError("the report lacks ranks")
    if f"GPU-{FAULTY_RANK:032x}" not in (text or page.read_text()):
        raise RuntimeError(f"the {form} does not name the faulty device")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall


def main() -> None:
    forms = ("summary", "json", "html")
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch))
        rounds = [[time_report(Path(scratch), form) for form in forms] for _ in range(ROUNDS)]
    results = [
        {
            "ranks": RANKS,
            "form": form,
            "cpu_seconds": round(statistics.median(cpu for cpu, _ in times), 2),
            "wall_seconds": round(statistics.median(wall for _, wall in times), 2),
        }
        for form, times in zip(forms, zip(*rounds, strict=True), strict=True)
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
