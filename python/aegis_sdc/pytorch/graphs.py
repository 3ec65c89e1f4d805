"""Follows the replays of CUDA graphs, in which none of the program's Python runs."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc.pytorch import runtime

#: After this many seconds without a step, a replay does what the end of a step would.
_PATIENCE = 2.0

_Method = Callable[..., None]


class _Capture(threading.local):
    #: The optimizers that have stepped since this thread last began a capture.
    optimizers: list[weakref.ref[torch.optim.Optimizer]] | None = None


class _Progress:
    steps = -1
    since = 0.0

    def is_overdue(self, steps: int) -> bool:
        now = time.monotonic()
        overdue = steps == self.steps and now - self.since >= _PATIENCE
        if overdue or steps != self.steps:
            self.steps, self.since = steps, now
        return overdue


_capture = _Capture()
_progress = _Progress()
_optimizers = weakref.WeakKeyDictionary[object, list[weakref.ref[torch.optim.Optimizer]]]()
#: The session whose checks each graph holds.
_sessions = weakref.WeakKeyDictionary[object, weakref.ref[object]]()


def captures(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer's step was only captured. It then counts on every replay."""
    if _capture.optimizers is None or not torch.cuda.is_current_stream_capturing():
        return False
    _capture.optimizers.append(weakref.ref(optimizer))
    return True


def beginning(original: _Method) -> _Method:
    @functools.wraps(original)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        _capture.optimizers = _optimizers[graph] = []
        if (session := runtime.current()) is None:
            _sessions.pop(graph, None)
        else:
            _sessions[graph] = weakref.ref(session)
        original(graph, *args, **kwargs)

    return capture_begin


def replaying(original: _Method) -> _Method:
    @functools.wraps(original)
    def replay(graph: object, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        if (session := runtime.current()) is None:
            return
        if (checker := _sessions.get(graph)) is None or checker() is not session:
            session.sensors["matmul"].count_unchecked("CUDA graph captured before the guard")
        for reference in _optimizers.get(graph, ()):
            if (optimizer := reference()) is not None:
                session.steps.optimizer_stepped(optimizer)
        if _progress.is_overdue(session.native.steps):
            session.native.bubble()
            session.stop_if_wrong()

    return replay


def install() -> None:
    graph: Any = torch.cuda.CUDAGraph
    graph.capture_begin = beginning(graph.capture_begin)
    graph.replay = replaying(graph.replay)
