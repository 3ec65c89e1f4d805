"""Measures how much of the verification lands in a pipeline's idle time, and prints JSON.

Four ranks train on the CPU while a drill flags a matmul now and then. Stages sleep for most of
their time, so that the bubbles are the schedule's and not the machine's. Only replays take the
device's time: references are worked out on a thread of their own.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

import aegis_sdc

RANKS = 4
WIDTH = 128
MICROBATCHES = 8
STEPS = 20
FORWARD_SECONDS = 0.04
DRILL = "site=matmul,rate=0.025,value=add:0.5,step=1"
#: Each schedule, with its stages per rank.
SCHEDULES = {"ScheduleGPipe": 1, "Schedule1F1B": 1, "ScheduleInterleaved1F1B": 2}
#: A stage that waits this long between a replay and its next work was not delayed by the replay.
STILL_IDLE_SECONDS = 0.005


class Probe:
    """Sits under the library's hook, and counts the replays after which a stage still waits."""

    def __init__(self) -> None:
        self.guard: aegis_sdc.Guard | None = None
        self.counted = self.still_idle = 0
        self._wait = schedules._wait_batch_p2p
        vars(schedules)["_wait_batch_p2p"] = lambda work: self._waiting(work)

    def _waiting(self, work: list[dist.Work]) -> None:
        assert self.guard is not None
        # A plain list is a wait that is not offered as a bubble.
        plain = type(work) is list
        total = self.counted if plain else self.guard.report()["replays"]["in_bubbles"]
        start = time.perf_counter()
        self._wait(work)
        if time.perf_counter() - start > STILL_IDLE_SECONDS:
            self.still_idle += total - self.counted
        self.counted = total


class Stage(nn.Sequential):
    def __init__(self, seconds: float) -> None:
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self._seconds = seconds

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        time.sleep(self._seconds)
        output: torch.Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(2 * self._seconds))
        return output


def train(kind: str, rank: int) -> None:
    count, cpu = RANKS * SCHEDULES[kind], torch.device("cpu")
    own = SCHEDULES[kind]
    parts = nn.ModuleList(Stage(FORWARD_SECONDS / own) for _ in range(own))
    stages = [
        pipelining.PipelineStage(part, rank + RANKS * n, count, cpu) for n, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, kind)(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(parts.parameters(), 1e-3)
    for _ in range(STEPS):
        x = torch.randn(32 * MICROBATCHES, WIDTH)
        optimizer.zero_grad()
        schedule.step(*[x] * (rank == 0), **{"target": x} if rank == RANKS - 1 else {})
        optimizer.step()


def run_rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    probe = Probe()
    for kind in SCHEDULES:
        probe.counted = probe.still_idle = 0
        probe.guard = aegis_sdc.protect(folder / kind, budget="full", on_sdc="report", inject=DRILL)
        with probe.guard:
            train(kind, rank)
        (folder / f"{kind}-{rank}.json").write_text(json.dumps(probe.still_idle))
    dist.destroy_process_group()


def summarise(kind: str, folder: Path) -> dict[str, Any]:
    report = aegis_sdc.read_report(folder / kind)
    confirmed = sum(finding["verdict"] == "corruption" for finding in report["findings"])
    if not 0 < confirmed == report["injected"]:
        raise RuntimeError(f"{kind}: {confirmed} of {report['injected']} faults were confirmed")
    total = sum(report["replays"].values())
    idle = sum(json.loads(path.read_text()) for path in folder.glob(f"{kind}-*.json"))
    places = report["replays"] | {"in_bubbles_and_still_idle": idle}
    shares = {place: round(number / total, 2) for place, number in places.items()}
    return {"schedule": kind, "faults": confirmed, "replays": total, "shares": shares}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="fork")
        print(json.dumps([summarise(kind, folder) for kind in SCHEDULES]))


if __name__ == "__main__":
    main()
