"""Counts one step per round of optimizer steps, however many optimizers there are."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from aegis_sdc.pytorch import graphs, runtime

_MOST_ABSENCES = 8
_STEP_CALL = torch.optim.Optimizer.profile_hook_step(print).__code__


class Observer(Protocol):
    def wants_updates(self) -> bool:
        """Whether `before_update` has anything to do."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are there, and the optimizer has not used them yet."""

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def before_step_ends(self) -> None: ...


class Steps:
    """A round ends when every optimizer of recent rounds has stepped, or when one steps twice.

    Waiting for one that sits a round out gives work too early a step, which is the safe side.
    """

    def __init__(self, end_step: Callable[[], None]) -> None:
        self._end_own_step = end_step
        self._observer: Observer | None = None
        #: The rounds that each has sat out.
        self._members = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._optimizer_ended_step = False

    @property
    def round_is_open(self) -> bool:
        """Whether some of the optimizers have stepped, and others not yet."""
        return bool(self._stepped)

    def observe(self, observer: Observer) -> None:
        self._observer = observer
        self._hook_updates_if_wanted()

    def before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Return the step's new arguments, if its gradients come from a closure."""
        if (observer := self._observer) is None or not observer.wants_updates():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            observer.before_update(optimizer)
            return None

        def observed(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            observer.before_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], observed, *args[2:]), kwargs
        return args, kwargs | {"closure": observed}

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self._members and not self._stepped and optimizer not in self._members:
            # The round that has just ended turns out to have one more member.
            self._members[optimizer] = 0
            return
        if optimizer in self._stepped:
            self._end_round()
        if self._observer is not None:
            self._observer.after_update(optimizer)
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

    def _end_step(self) -> None:
        if self._observer is not None:
            self._observer.before_step_ends()
            self._hook_updates_if_wanted()
        self._end_own_step()

    def _hook_updates_if_wanted(self) -> None:
        if self._observer is not None and self._observer.wants_updates():
            _hook_updates()


def _is_outermost_step() -> bool:
    """An optimizer may wrap another, or call its base class."""
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        depth += frame.f_code is _STEP_CALL
        frame = frame.f_back
    return depth <= 1


@_disable_dynamo
def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if (session := runtime.current()) is None or not _is_outermost_step():
        return None
    return session.steps.before_step(optimizer, args, kwargs)


@_disable_dynamo
def _after_optimizer_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    session = runtime.current()
    if session is not None and _is_outermost_step() and not graphs.captures(optimizer):
        session.steps.optimizer_stepped(optimizer)


@functools.cache
def _hook_updates() -> None:
    """Only on demand, since a hook breaks the graph of a compiled optimizer."""
    register_optimizer_step_pre_hook(_before_optimizer_step)


def install() -> None:
    register_optimizer_step_post_hook(_after_optimizer_step)
    graphs.install()
