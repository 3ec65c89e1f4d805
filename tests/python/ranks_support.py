"""Runs jobs of real processes over Gloo on loopback, forked from one that has imported PyTorch.

A job's program is a function of a test module. It gets a `Rank`, and returns what JSON can hold.
"""

import dataclasses
import datetime
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import aegis_sdc
from aegis_sdc.pytorch import runtime

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_LONGEST_JOB_SECONDS = 240


@dataclasses.dataclass
class Rank:
    rank: int
    world: int
    folder: str
    port: int
    device: str = "cpu"

    def init(self):
        store = dist.TCPStore("127.0.0.1", self.port, is_master=False)
        limit = datetime.timedelta(seconds=2 * _LONGEST_JOB_SECONDS)
        dist.init_process_group(
            "gloo", store=store, rank=self.rank, world_size=self.world, timeout=limit
        )

    def protect(self, **options):
        """Joins the job if need be. The guard checks everything and lets the test go on."""
        if not dist.is_initialized():
            self.init()
        defaults = {"budget": "full", "on_sdc": "report"}
        return aegis_sdc.protect(Path(self.folder) / "run", **defaults | options)

    def batch(self, step, rows=8, width=16):
        generator = torch.Generator().manual_seed(100 * step + self.rank)
        return torch.randn(rows, width, generator=generator).to(self.device)

    def record(self, result):
        (Path(self.folder) / f"result-{self.rank}.json").write_text(json.dumps(result))

    def leave(self, result):
        """At once, whatever the other ranks are doing."""
        self.record(result)
        os._exit(0)


@dataclasses.dataclass
class Outcome:
    codes: list
    results: list
    out: Path


class Jobs:
    def __init__(self):
        # CUDA cannot be used after a fork, if the parent has asked the driver for its devices.
        environment = os.environ | LOOPBACK | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._parent = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def run(self, program, world, folder, *, may_fail=False, device="cpu", imports=(), **arguments):
        """With `may_fail`, ranks leave as an interpreter does, and their codes are not checked.

        `imports` names modules that are imported once for all ranks, and for this job alone.
        """
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = [world, str(folder), store.port, device]
        order = [program.__module__, program.__name__, imports, shared, may_fail, arguments]
        print(json.dumps(order), file=self._parent.stdin, flush=True)
        codes = json.loads(self._parent.stdout.readline())
        assert may_fail or codes == [0] * world
        files = (folder / f"result-{rank}.json" for rank in range(world))
        results = [json.loads(file.read_text()) if file.exists() else None for file in files]
        return Outcome(codes, results, folder / "run")

    def close(self):
        self._parent.communicate()


def mlp(seed=0, width=16):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
    return torch.nn.Sequential(*layers)


def backward(me, model, step):
    loss = model(me.batch(step)).square().mean()
    loss.backward()
    return loss


def train(me, model, optimizer, steps, before_update=lambda step: None):
    for step in steps:
        optimizer.zero_grad()
        backward(me, model, step)
        before_update(step)
        optimizer.step()


def average_gradients(model, group=None):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


def summary(guard):
    """Closes the guard."""
    guard.close()
    report = guard.report()
    return {name: report[name] for name in ("findings", "coverage")} | {
        "warnings": list(report["warnings"])
    }


def verdicts(outcome, sensor=None):
    return [
        (finding["verdict"], finding["rank"], finding["step"])
        for result in outcome.results
        for finding in result["findings"]
        if sensor in (None, finding["sensor"])
    ]


def traffic():
    sent = runtime.active.sensors["ranks"].native.traffic
    return {"messages": sent.messages, "bytes": sent.bytes, "peers": sent.peers}


def _be_rank(program, me, may_fail, arguments):
    os.environ.update(RANK=str(me.rank), LOCAL_RANK=str(me.rank), WORLD_SIZE=str(me.world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(me.port))
    signal.alarm(_LONGEST_JOB_SECONDS)
    me.record(program(me, **arguments))
    if may_fail:
        sys.exit()
    dist.barrier()
    os._exit(0)


def _run_job(answers, program, shared, may_fail, arguments):
    gc.freeze()
    children = []
    for rank in range(shared[0]):
        if (child := os.fork()) == 0:
            _be_rank(program, Rank(rank, *shared), may_fail, arguments)
        children.append(child)
    print(json.dumps([_exit_code(child) for child in children]), file=answers, flush=True)


def _exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # What every rank would otherwise import and install for itself.
    importlib.import_module("torch._dynamo")
    with tempfile.TemporaryDirectory() as out:
        aegis_sdc.protect(out).close()
    for line in sys.stdin:
        module, name, imports, *job = json.loads(line)
        program = getattr(importlib.import_module(module), name)
        if not imports:
            _run_job(answers, program, *job)
        elif (leader := os.fork()) == 0:
            for each in imports:
                importlib.import_module(each)
            _run_job(answers, program, *job)
            os._exit(0)
        elif code := _exit_code(leader):
            print(json.dumps([code]), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
