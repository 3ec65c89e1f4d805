"""Measures how much of the verification lands in a pipeline's idle time, and prints JSON.

Four ranks train on the CPU while a drill flags a matmul now and then. Stages sleep for most of
their time, so that the bubbles are the schedule's and not the machine's. Only replays take the
device's time: references are worked out on a thread of their own.
"""

import json
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

import aegis_sdc
from aegis_sdc.pytorch.sensors import matmul

RANKS = 4
WIDTH = 384
MICROBATCHES = 8
STEPS = 12
FORWARD_SECONDS = 0.04
DRILL = "site=matmul,rate=0.025,value=add:0.5,step=1"
#: Each schedule, with its stages per rank.
SCHEDULES = {"ScheduleGPipe": 1, "Schedule1F1B": 1, "ScheduleInterleaved1F1B": 2}
PLACES = {"bubble_and_wait": "in_bubbles", "_end_step": "between_steps"}
#: A stage that waits this long between a replay and its next work was not delayed by the replay.
STILL_IDLE_SECONDS = 0.005


class Probe:
    """Sits under the library's own hooks, and sorts the replayed kernels by where they run."""

    def __init__(self) -> None:
        self.kernels: Counter[str] = Counter()
        self._since_compute = 0
        self._kernel, self._wait = matmul.own_kernel, schedules._wait_batch_p2p
        vars(matmul)["own_kernel"] = lambda *args: self._replay(*args)
        vars(schedules)["_wait_batch_p2p"] = lambda work: self._waiting(work)

    def compute(self, seconds: float) -> None:
        self._since_compute = 0
        time.sleep(seconds)

    def _replay(self, *args: Any) -> None:
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        place = next((PLACES[name] for name in PLACES.keys() & callers), "elsewhere")
        self.kernels[place] += 1
        self._since_compute += place != "elsewhere"
        self._kernel(*args)

    def _waiting(self, work: list[dist.Work]) -> None:
        start = time.perf_counter()
        self._wait(work)
        if time.perf_counter() - start > STILL_IDLE_SECONDS:
            self.kernels["in_idle_time"] += self._since_compute
            self._since_compute = 0


class Stage(nn.Sequential):
    def __init__(self, probe: Probe, seconds: float) -> None:
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self._probe, self._seconds = probe, seconds

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._probe.compute(self._seconds)
        output: torch.Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        if output.requires_grad:
            output.register_hook(lambda _: self._probe.compute(2 * self._seconds))
        return output


def train(kind: str, rank: int, probe: Probe) -> None:
    count, cpu = RANKS * SCHEDULES[kind], torch.device("cpu")
    own = SCHEDULES[kind]
    parts = nn.ModuleList(Stage(probe, FORWARD_SECONDS / own) for _ in range(own))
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
        probe.kernels.clear()
        with aegis_sdc.protect(folder / kind, budget="full", on_sdc="report", inject=DRILL):
            train(kind, rank, probe)
        (folder / f"{kind}-{rank}.json").write_text(json.dumps(probe.kernels))
    dist.destroy_process_group()


def summarise(kind: str, folder: Path) -> dict[str, Any]:
    report = aegis_sdc.read_report(folder / kind)
    confirmed = sum(finding["verdict"] == "corruption" for finding in report["findings"])
    if not 0 < confirmed == report["injected"]:
        raise RuntimeError(f"{kind}: {confirmed} of {report['injected']} faults were confirmed")
    kernels: Counter[str] = Counter()
    for path in folder.glob(f"{kind}-*.json"):
        kernels.update(json.loads(path.read_text()))
    # The drill uses the same kernel, twice for each fault.
    kernels["elsewhere"] -= 2 * confirmed
    total = kernels.total() - kernels["in_idle_time"]
    shares = {place: round(number / total, 2) for place, number in sorted(kernels.items())}
    return {"schedule": kind, "faults": confirmed, "replayed_kernels": total, "shares": shares}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="fork")
        print(json.dumps([summarise(kind, folder) for kind in SCHEDULES]))


if __name__ == "__main__":
    main()
