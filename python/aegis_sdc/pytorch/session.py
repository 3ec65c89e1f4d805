"""Starts and ends the protection of this process."""

import atexit
import dataclasses
import functools
import multiprocessing.util
import os
import platform
import threading
from typing import Any

import torch

from aegis_sdc import _native, job, seats
from aegis_sdc.guard import WrongResult
from aegis_sdc.log import tell
from aegis_sdc.pytorch import bubbles, compiled, runtime, savers, sensors, steps
from aegis_sdc.pytorch.checkpoints import Checkpoints
from aegis_sdc.pytorch.interception import hidden_from_compiler, timing_the_crossing
from aegis_sdc.pytorch.layers import FORWARD, Layers
from aegis_sdc.pytorch.mode import read_mode
from aegis_sdc.settings import Settings
from aegis_sdc.signals import pass_on_if_from_a_handler

_lock = threading.RLock()


class Session:
    def __init__(self, settings: Settings) -> None:
        self.job = join_job(settings)
        self.settings = dataclasses.replace(settings, out=self.job.out, attempt=self.job.attempt)
        options = self.settings.to_options()
        options.rank = _rank()
        options.software = {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda or "",
        }
        self.native = _native.Guard(options, read_mode)
        self.layers = Layers(self.native)
        self.steps = steps.Steps(self._end_step)
        self.checkpoints = Checkpoints(self, options.rank)
        self.sensors: dict[str, Any] = {
            name: module.attach(self) for name, module in sensors.modules().items()
        }

    @hidden_from_compiler
    def locate(self) -> tuple[int, int]:
        """Where the running operator belongs. A program without steps is stopped from here."""
        where = self.layers.locate()
        if compiled.running.graph is not None:
            where = compiled.refine(self.layers, where)
        if where[1] == FORWARD and self.native.must_stop:
            raise WrongResult
        return where

    def stop_if_wrong(self) -> None:
        if self.native.must_stop:
            raise WrongResult

    def close(self) -> None:
        if runtime.active is self:
            runtime.active = None
            self.job.leave()
        self.native.close()

    def _end_step(self) -> None:
        self.checkpoints.trainer = threading.get_ident()
        self.native.step()
        self.stop_if_wrong()


def join_job(settings: Settings) -> job.Membership:
    out = os.path.abspath(settings.out)
    return job.join(out, settings.attempt, stops=settings.on_sdc == "stop", rank=_rank_in_group())


def start(settings: Settings) -> Session:
    with _lock:
        if runtime.active is not None:
            raise RuntimeError("this process is already protected; close that guard first")
        _install()
        runtime.active = Session(settings)
        runtime.starter = None
        # A process of `multiprocessing` leaves without running `atexit`.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
        return runtime.active


def start_on_first_use(settings: Settings) -> None:
    def starter() -> Session | None:
        with _lock:
            if runtime.starter is starter:
                try:
                    start(settings)
                except OSError as error:
                    pass_on_if_from_a_handler(error)
                    runtime.starter = None
                    tell(f"aegis-sdc: warning: NOTHING IS BEING CHECKED: {error}")
            return runtime.active

    _install()
    runtime.starter = starter


def _rank_in_group() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    return None


def _rank() -> int:
    rank = _rank_in_group()
    return (seats.rank_in_environment() or 0) if rank is None else rank


@functools.cache
def _install() -> None:
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if table is None:
        raise RuntimeError(f"aegis-sdc needs PyTorch 2.10 or later; this is {torch.__version__}")
    _native.use_exchange_table(table)
    with timing_the_crossing():
        for module in sensors.modules().values():
            module.install()
    compiled.install()
    steps.install()
    savers.install()
    bubbles.install()
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_after_fork)


def _at_exit() -> None:
    runtime.starter = None
    if (session := runtime.active) is not None:
        session.close()
        # Freeing a GPU's memory waits for the GPU, which may be waiting for a dead rank.
        session.native.abandon()
        if session.native.must_stop:
            _native.exit_stopped_after_shutdown()


def _after_fork() -> None:
    """The parent's guard has lost its thread here, so the child gets one of its own."""
    global _lock
    _lock = threading.RLock()
    if (inherited := runtime.active) is not None:
        inherited.native.abandon()
        runtime.active = None
        start_on_first_use(inherited.settings)
