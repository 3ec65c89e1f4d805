"""One variant in a process of its own, since hooks stay once they are installed."""

import ctypes
import dataclasses
import functools
import importlib
import multiprocessing
import os
import platform
import resource
import struct
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from benchmarks.overhead.workloads import WORKLOADS, Training

UNPROTECTED, CONTROL = "unprotected", "control"
PEER_FULL, PEER_SAMPLED = "sdcguard, every step", "sdcguard, same coverage"


@dataclasses.dataclass
class Step:
    seconds: float
    loss: float
    peak_bytes: int
    #: Of starting the guard.
    start_seconds: float
    #: The share of one core that other threads took.
    background: float
    #: The guard's own report so far.
    report: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Machine:
    device: str
    #: For a run on the CPU.
    core: int
    bf16: bool


class Variant:
    """Any name that is not one of the four above is a budget."""

    def __init__(self, name: str, workload: str, machine: Machine) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "transformers.modeling_utils", "torch._dynamo"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, workload, machine, theirs))
        self._process.start()
        theirs.close()

    def begin(self, steps: int = 1, *, peer_checks: bool = True) -> None:
        self._pipe.send((steps, peer_checks))

    def result(self) -> Step:
        step: Step = self._pipe.recv()
        return step

    def close(self) -> None:
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()


def _now(device: str) -> float:
    """On the CPU, the training thread's time. The guard's own thread wakes by the wall clock, which
    runs faster than that while the variants share a core, so it is reported apart."""
    if device == "cpu":
        return time.thread_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def _other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


def _peak_bytes(device: str) -> int:
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_reserved()


def _ask_for_long_turns() -> None:
    """Each turn on the shared core starts with cold caches, which a job on its own would not have.

    Linux grants turns of up to 0.1 s since 6.12, and ignores the wish before.
    """
    sched_setattr = {"x86_64": 314, "aarch64": 274}[platform.machine()]
    wish = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, 100_000_000, 0, 0)
    ctypes.CDLL(None).syscall(sched_setattr, 0, wish, 0)


def _serve(name: str, workload: str, machine: Machine, pipe: Connection) -> None:
    device = machine.device
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    if device == "cpu":
        os.sched_setaffinity(0, {machine.core})
        _ask_for_long_turns()
    training = Training(workload, device, machine.bf16)
    guard = peer = None
    with tempfile.TemporaryDirectory() as out:
        started = _now(device)
        if name in (PEER_FULL, PEER_SAMPLED):
            recompute = WORKLOADS[workload].recompute
            peer = importlib.import_module("sdcguard").SDCGuard(every=2, recompute=recompute)
            peer.protect(training.model)
        elif name not in (UNPROTECTED, CONTROL):
            guard = importlib.import_module("aegis_sdc").protect(out, budget=name)
        start_seconds = _now(device) - started

        for steps, peer_checks in iter(pipe.recv, None):
            # The peer checks even steps.
            odd = name == PEER_SAMPLED and not peer_checks
            around = [functools.partial(peer.on_step, int(odd))] if peer else []
            wall, others = time.perf_counter(), _other_threads_seconds()
            started = _now(device)
            for _ in range(steps):
                loss = training.step(*around)
            seconds = _now(device) - started
            background = (_other_threads_seconds() - others) / (time.perf_counter() - wall)
            report = guard.report() if guard else None
            peak = _peak_bytes(device)
            pipe.send(Step(seconds, loss.item(), peak, start_seconds, background, report))
        if guard:
            guard.close()
