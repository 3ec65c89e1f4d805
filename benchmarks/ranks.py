"""Times DDP steps with and without the gate, interleaved, and counts what each rank sends."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aegis_sdc
from aegis_sdc.pytorch import runtime

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "control": {},
    "default, gate": {"gate": True},
    "full": {"budget": "full"},
    "full, gate": {"budget": "full", "gate": True},
}
#: Each variant is compared with the same one without the gate.
BASES = {"control": "default", "default, gate": "default", "full, gate": "full"}
WARM_UP_STEPS = 3


def measure(variant: str, device: str, options: argparse.Namespace, out: str) -> dict[str, float]:
    """Train from the same start under one guard, and return the cost of a step."""
    torch.manual_seed(0)
    layers = (torch.nn.Linear(options.width, options.width) for _ in range(options.layers))
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    torch.manual_seed(dist.get_rank())
    rows = torch.randn(options.rows, options.width, device=device)

    def counters(steps: int) -> dict[str, float]:
        for _ in range(steps):
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
        wall, cpu = time.perf_counter(), time.process_time()
        guard.verify()
        wall = time.perf_counter() if device != "cpu" else wall
        assert runtime.active is not None
        sent = runtime.active.sensors["ranks"].native.traffic
        return {
            "ms": wall * 1e3,
            "cpu_ms": cpu * 1e3,
            "messages": sent.messages,
            "bytes": sent.bytes,
        }

    with aegis_sdc.protect(out, **VARIANTS[variant]) as guard:
        before, after = counters(WARM_UP_STEPS), counters(options.steps)
        dist.barrier()
    if (report := guard.report())["findings"] or report["warnings"]:
        raise SystemExit(f"healthy training was not quiet: {report}")
    result = {name: (after[name] - before[name]) / options.steps for name in after}
    return result | {"weights": sum(each.double().sum().item() for each in model.parameters())}


def run_rank(rank: int, world: int, port: Any, options: argparse.Namespace, results: Any) -> None:
    torch.set_num_threads(1)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for _ in range(1, world):
            port.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", port.get())
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world)
    names = options.variants
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as out:
        for turn in range(options.rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                samples[name].append(measure(name, options.device, options, out))
    if len({sample["weights"] for each in samples.values() for sample in each}) != 1:
        raise SystemExit("the variants trained to different weights")
    results.put(samples)
    dist.barrier()
    dist.destroy_process_group()


def run_job(world: int, options: argparse.Namespace) -> list[dict[str, list[dict[str, float]]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    port, results = context.Queue(), context.Queue()
    ranks = [
        context.Process(target=run_rank, args=(rank, world, port, options, results), daemon=True)
        for rank in range(world)
    ]
    for process in ranks:
        process.start()
    samples = [results.get(timeout=900) for _ in ranks]
    for process in ranks:
        process.join()
    return samples


def summarise(name: str, ranks: list[dict[str, list[dict[str, float]]]]) -> dict[str, float]:
    """Traffic is that of the busiest rank, and times are means over the ranks."""

    def times(variant: str, unit: str) -> list[float]:
        rounds = zip(*(rank[variant] for rank in ranks), strict=True)
        return [statistics.mean(sample[unit] for sample in samples) for samples in rounds]

    row = {unit: max(rank[name][-1][unit] for rank in ranks) for unit in ("messages", "bytes")}
    for unit in ("ms", "cpu_ms"):
        row[unit] = statistics.median(times(name, unit))
        if (base := BASES.get(name)) in ranks[0] and len(ranks[0][name]) > 1:
            extra = [a - b for a, b in zip(times(name, unit), times(base, unit), strict=True)]
            row[f"extra_{unit}"] = statistics.mean(extra)
            row[f"extra_{unit}_margin_95"] = 2 * statistics.stdev(extra) / len(extra) ** 0.5
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    for name, default in {
        "width": 256,
        "layers": 8,
        "rows": 128,
        "steps": 16,
        "rounds": 10,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    table = {}
    for world in options.ranks:
        ranks = run_job(world, options)
        table[world] = {name: summarise(name, ranks) for name in options.variants}
        for name, row in table[world].items():
            print(f"{world:3} ranks  {name:14}", *(f"{k} {v:.5g} " for k, v in row.items()))
    if options.json:
        setup = {name: value for name, value in vars(options).items() if name != "json"}
        options.json.write_text(json.dumps(setup | {"per_step": table}, indent=1))


if __name__ == "__main__":
    main()
