"""Adapts `torch.distributed` and optimizers to the exchange between ranks and to the gate."""

import atexit
import functools
import os
from typing import Any

import torch
from torch._compile import _disable_dynamo

from aegis_sdc import _native
from aegis_sdc._native import ranks as native
from aegis_sdc.pytorch import runtime, steps
from aegis_sdc.pytorch.sensors.ranks import gate, rendezvous
from aegis_sdc.pytorch.sensors.ranks.replicas import Replicas
from aegis_sdc.pytorch.session import Session

#: The newest one, which outlives its guard in order to end a process that must stop.
_newest: native.Ranks | None = None


class Ranks(steps.Observer):
    def __init__(self, session: Session) -> None:
        self.native = native.Ranks(session.native, gate.seconds())
        self.rendezvous = rendezvous.Rendezvous(self.native)
        self.gate = (
            gate.Gate(session, self.native, self.rendezvous) if session.settings.gate else None
        )
        self._replicas = Replicas(session, self.native, self.rendezvous)
        self._guard = session.native
        self.rendezvous.join()

    def wants_updates(self) -> bool:
        return self.gate is not None or self._replicas.looks_early

    @_disable_dynamo
    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._replicas.before_update(optimizer)
        if self.gate is not None:
            self.gate.before_update(optimizer)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._replicas.after_update(optimizer)
        if self.gate is not None:
            self.gate.after_update(optimizer)

    def before_step_ends(self) -> None:
        self.rendezvous.catch_up(self._guard.steps)
        if self.gate is not None:
            self.gate.after_step()


def attach(session: Session) -> Ranks:
    global _newest
    ranks = Ranks(session)
    session.steps.observe(ranks)
    _newest = ranks.native
    return ranks


def install() -> None:
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_after_fork)
    if torch.distributed.is_available():
        _join_with_the_job()


def _join_with_the_job() -> None:
    """A fault in the first step must find the links up, so they are made with the process group."""
    c10d: Any = torch.distributed.distributed_c10d
    if (original := getattr(c10d, "_update_default_pg", None)) is None:
        return

    @functools.wraps(original)
    def update_default_pg(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if (session := runtime.active) is not None:
            session.sensors["ranks"].rendezvous.join()

    c10d._update_default_pg = update_default_pg


def _at_exit() -> None:
    """A rank whose collective failed because another rank has stopped ends with the same code."""
    if _newest is not None and _newest.stop_unnoticed:
        _native.exit_stopped_after_shutdown()


def _after_fork() -> None:
    global _newest
    rendezvous.disown_process_group()
    if _newest is not None:
        _newest.abandon()
        _newest = None
