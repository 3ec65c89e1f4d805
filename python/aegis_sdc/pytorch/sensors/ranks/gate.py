"""Holds each optimizer's update until every rank has settled its checks."""

import functools
import os
import weakref
from typing import Any

import torch
from torch._compile import _disable_dynamo

from aegis_sdc._native import ranks as native
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.sensors.ranks.rendezvous import Rendezvous
from aegis_sdc.pytorch.session import Session

_SECONDS_VARIABLE = "AEGIS_SDC_GATE_SECONDS"
_DEFAULT_SECONDS = 30.0

_C: Any = torch._C


def seconds() -> float:
    text = os.environ.get(_SECONDS_VARIABLE) or str(_DEFAULT_SECONDS)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{_SECONDS_VARIABLE} must be a number; got '{text}'") from None


class Gate:
    def __init__(self, session: Session, ranks: native.Ranks, rendezvous: Rendezvous) -> None:
        self._session = weakref.proxy(session)
        self._ranks, self._rendezvous = ranks, rendezvous
        self._absent = False
        self._in_scaler = False
        #: The optimizers that the last passage has served, and autograd's count of nodes then.
        self._served = weakref.WeakSet[torch.optim.Optimizer]()
        self._nodes = -1
        _install()

    @_disable_dynamo
    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._in_scaler:
            return
        if _C._current_graph_task_id() != -1:
            self._leave_open("it is applied inside the backward pass")
        elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._leave_open("it is part of a CUDA graph")
        elif self._absent or self._shares_last_passage(optimizer):
            self._session.native.verify()
        else:
            self._served.clear()
            self._rendezvous.catch_up(self._session.native.steps)
            self._ranks.pass_gate()
        self.after_update(optimizer)
        self._session.stop_if_wrong()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._served.add(optimizer)
        self._nodes = _C._autograd._get_sequence_nr()

    def after_step(self) -> None:
        if self._nodes < 0:
            self._leave_open("no torch.optim optimizer applies it")

    def set_absent(self, absent: bool) -> None:
        self._absent = absent
        self._ranks.set_absent(absent)

    def scaled_step(self, step: Any, optimizer: torch.optim.Optimizer) -> Any:
        """A scaler may skip the update on this rank alone, so the gate comes before it decides."""
        self.before_update(optimizer)
        self._in_scaler = True
        try:
            return step()
        finally:
            self._in_scaler = False

    def _shares_last_passage(self, optimizer: torch.optim.Optimizer) -> bool:
        """Ranks need not have equally many optimizers, so consecutive ones meet only once."""
        return optimizer not in self._served and self._nodes == _C._autograd._get_sequence_nr()

    def _leave_open(self, why: str) -> None:
        self._ranks.warn("THE GATE DOES NOT HOLD THE UPDATE", why)


def _current() -> Gate | None:
    session = runtime.active
    return None if session is None else session.sensors["ranks"].gate


@functools.cache
def _install() -> None:
    scaler: Any = torch.amp.GradScaler
    scaler_step = scaler.step

    @functools.wraps(scaler_step)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(scaler_step, self, optimizer, *args, **kwargs)
        gate = _current() if self.is_enabled() else None
        return call() if gate is None else gate.scaled_step(call, optimizer)

    scaler.step = step
    if torch.distributed.is_available():
        _install_join()


def _install_join() -> None:
    from torch.distributed.algorithms.join import Join

    join: Any = Join
    join_exit = join.__exit__

    @functools.wraps(join_exit)
    def shadow_the_others(*args: Any, **kwargs: Any) -> Any:
        if (gate := _current()) is None:
            return join_exit(*args, **kwargs)
        gate.set_absent(True)
        try:
            return join_exit(*args, **kwargs)
        finally:
            gate.set_absent(False)

    join.__exit__ = shadow_the_others
