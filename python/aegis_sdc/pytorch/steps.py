"""Counts one step per round of optimizer steps, however many optimizers there are."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from aegis_sdc.pytorch import graphs, runtime

_MOST_ABSENCES = 8
_STEP_CALL = torch.optim.Optimizer.profile_hook_step(print).__code__


class Steps:
    """A round ends when every optimizer of recent rounds has stepped, or when one steps twice.

    Waiting for one that sits a round out gives work too early a step, which is the safe side.
    """

    def __init__(self, end_step: Callable[[], None]) -> None:
        self._end_step = end_step
        #: The rounds that each has sat out.
        self._members = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._optimizer_ended_step = False

    @property
    def round_is_open(self) -> bool:
        """Whether some of the optimizers have stepped, and others not yet."""
        return bool(self._stepped)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self._members and not self._stepped and optimizer not in self._members:
            # The round that has just ended turns out to have one more member.
            self._members[optimizer] = 0
            return
        if optimizer in self._stepped:
            self._end_round()
        self._stepped.add(optimizer)
        if len(self._stepped) >= len(self._members) and self._stepped.issuperset(self._members):
            self._end_round()

    def mark_by_hand(self) -> None:
        if not self._optimizer_ended_step:
            self._stepped.clear()
            self._end_step()
        self._optimizer_ended_step = False

    def _end_round(self) -> None:
        absences = {member: n + 1 for member, n in self._members.items() if n < _MOST_ABSENCES}
        self._members = weakref.WeakKeyDictionary(absences | dict.fromkeys(self._stepped, 0))
        self._stepped = weakref.WeakSet()
        self._optimizer_ended_step = True
        self._end_step()


@_disable_dynamo
def _after_optimizer_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if (session := runtime.current()) is None:
        return
    # An optimizer may wrap another, or call its base class.
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        depth += frame.f_code is _STEP_CALL
        frame = frame.f_back
    if depth <= 1 and not graphs.captures(optimizer):
        session.steps.optimizer_stepped(optimizer)


def install() -> None:
    register_optimizer_step_post_hook(_after_optimizer_step)
    graphs.install()
