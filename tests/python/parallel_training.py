"""Trains one small model in each of PyTorch's ways, with no word of aegis-sdc.

As a program for a launcher, it takes a stack and a number of steps.
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 64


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


def pipeline(kind="Schedule1F1B", per_rank=1, v_shaped=False):
    from torch.distributed import pipelining

    rank, ranks, model = dist.get_rank(), dist.get_world_size(), blocks()
    count, cpu = ranks * per_rank, torch.device("cpu")
    own = [rank, count - 1 - rank] if v_shaped else range(rank, count, ranks)
    stages = [pipelining.PipelineStage(model[index], index, count, cpu) for index in own]
    schedule = getattr(pipelining, kind)(
        stages if per_rank > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss
    )

    def run(x):
        schedule.step(*[x] * (rank == 0), **{"target": x} if count - 1 in own else {})

    return nn.ModuleList(stage.submod for stage in stages), run


STACKS = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "tensor_parallel": tensor_parallel,
    "1f1b": pipeline,
    "gpipe": lambda: pipeline("ScheduleGPipe"),
    "interleaved": lambda: pipeline("ScheduleInterleaved1F1B", per_rank=2),
    "looped": lambda: pipeline("ScheduleLoopedBFS", per_rank=2),
    "zero_bubble": lambda: pipeline("ScheduleInterleavedZeroBubble", per_rank=2),
    "zbv": lambda: pipeline("ScheduleZBVZeroBubble", per_rank=2, v_shaped=True),
    "dual_pipe": lambda: pipeline("ScheduleDualPipeV", per_rank=2, v_shaped=True),
}


class Training:
    def __init__(self, stack):
        self.model, self._passes = STACKS[stack]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)

    def step(self):
        self.optimizer.zero_grad()
        self._passes(torch.randn(128, WIDTH))
        self.optimizer.step()

    def digest(self):
        """Of this rank's weights and optimizer state."""
        digest = hashlib.sha256()
        for weight in self.optimizer.param_groups[0]["params"]:
            for tensor in (weight, *self.optimizer.state[weight].values()):
                digest.update(getattr(tensor, "to_local", tensor.detach)().detach().numpy())
        return digest.hexdigest()


def main(stack, steps):
    if "RANK" not in os.environ:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    # A restart finds the keys of the last start in the agent's store.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(start, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    if start == os.environ.get("CRASH_AT"):
        blocks()(torch.ones(WIDTH))
        dist.barrier()
        os._exit(1)
    training = Training(stack)
    for _ in range(int(steps)):
        training.step()
    print(f"{stack} {rank} {training.digest()}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
