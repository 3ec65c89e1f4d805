"""A program that trains one small model in each of PyTorch's ways, on the ranks of a launcher.

compare FOLDER        each stack plainly, protected, and with a fault on rank 1
train STACK STEPS     with no word of aegis-sdc; prints a digest of the weights
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 64
STEPS = 6
FAULTY_STEP = 3
DRILL = f"site=matmul,step={FAULTY_STEP},rank=1,value=add:0.5"


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(4)
        )
    )


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def whole_pass(model):
    return model, lambda x: model(x).square().mean().backward()


def ddp():
    model = nn.parallel.DistributedDataParallel(blocks())
    torch.manual_seed(dist.get_rank())
    return whole_pass(model)


def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, ranks = blocks(), mesh()
    for module in (*model, model):
        fully_shard(
            module, mesh=ranks, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    torch.manual_seed(dist.get_rank())
    return whole_pass(model)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    model, ranks = blocks(), mesh()
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, ranks, plan)
    return whole_pass(model)


def pipeline(kind="Schedule1F1B", per_rank=1):
    from torch.distributed import pipelining

    rank, ranks, model = dist.get_rank(), dist.get_world_size(), blocks()
    count, cpu = ranks * per_rank, torch.device("cpu")
    stages = [
        pipelining.PipelineStage(model[index], index, count, cpu)
        for index in range(rank, count, ranks)
    ]
    schedule = getattr(pipelining, kind)(
        stages if per_rank > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss
    )

    def run(x):
        schedule.step(*[x] * (rank == 0), **{"target": x} if rank == ranks - 1 else {})

    return nn.ModuleList(stage.submod for stage in stages), run


STACKS = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "tensor_parallel": tensor_parallel,
    "1f1b": pipeline,
    "gpipe": lambda: pipeline("ScheduleGPipe"),
    "interleaved": lambda: pipeline("ScheduleInterleaved1F1B", per_rank=2),
}


def train(stack, steps, after_step=lambda step, model: None):
    model, run = STACKS[stack]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(steps):
        optimizer.zero_grad()
        run(torch.randn(128, WIDTH))
        optimizer.step()
        after_step(step, model)
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    for weight in model.parameters():
        digest.update(getattr(weight, "to_local", weight.detach)().detach().numpy().tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def bubbles():
    """Lists the calls of the library's `bubble`, and lets them through."""
    from aegis_sdc._native import Guard

    calls, original = [], Guard.bubble
    Guard.bubble = lambda guard: calls.append(original(guard))
    yield calls
    Guard.bubble = original


def compare(folder):
    import torch.distributed.checkpoint as dcp

    import aegis_sdc

    def save(step, model):
        if stack == "fsdp2":
            dcp.save(model.state_dict(), checkpoint_id=folder / f"saved-{step + 1}")

    digests = {}
    for stack in STACKS:
        plain = train(stack, STEPS)
        with aegis_sdc.protect(folder / stack / "healthy", budget="full"), bubbles() as offered:
            digests[stack] = [plain, train(stack, STEPS), len(offered)]
        options = {"budget": "full", "on_sdc": "report", "inject": DRILL}
        with aegis_sdc.protect(folder / stack / "faulty", **options):
            train(stack, STEPS, save)
    (folder / f"digests-{dist.get_rank()}.json").write_text(json.dumps(digests))


def crash_in_first_start(step, _model):
    if step == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == os.environ.get("CRASH_AT", ""):
        os._exit(1)


def main(mode, *arguments):
    if "RANK" not in os.environ:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    # A restart finds the keys of the last start in the agent's store.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    if mode == "compare":
        compare(Path(arguments[0]))
    else:
        for stack in arguments[0].split(","):
            digest = train(stack, int(arguments[1]), crash_in_first_start)
            print(f"{stack} {rank} {digest}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
