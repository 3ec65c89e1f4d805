"""Pairs the passes of a non-reentrant checkpoint, by the order in which they save tensors."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from aegis_sdc.pytorch.interception import hidden_from_compiler
from aegis_sdc.pytorch.sensors.recompute.graph import Frontier
from aegis_sdc.pytorch.sensors.recompute.passes import Pass, Segment, Shield, first_pass

_checkpoint: Any = torch.utils.checkpoint
_C: Any = torch._C


class _Tap:
    """Shows each saved tensor to `observe` on its way to PyTorch's pack hook."""

    def __init__(
        self, current: Pass, pack: Any, observe: Callable[[int, torch.Tensor], None]
    ) -> None:
        numbers = itertools.count()
        # Autograd keeps a hook as long as the graph, so it lets go of the pass when that ends.
        self._target = target = [(current, observe)]

        @hidden_from_compiler
        def hook(tensor: torch.Tensor) -> Any:
            for its_pass, its_observer in target:
                its_pass.recording.advance()
                with its_pass.shield:
                    its_observer(next(numbers), tensor)
            return pack(tensor)

        # PyTorch marks its own hooks with attributes, and changes them while they are in use.
        hook.__dict__ = pack.__dict__
        self.hook = hook

    def close(self) -> None:
        self._target.clear()


def _recomputing(
    recompute: Callable[..., None], segment: Segment, recorded: set[int], kwargs: dict[str, Any]
) -> Callable[..., None]:
    def recompute_fn(*args: Any) -> None:
        if (again := segment.again()) is None:
            return recompute(*args)

        def observe(number: int, tensor: torch.Tensor) -> None:
            if number in recorded:
                again.activation(number, "", tensor)

        pack, unpack = _C._autograd._top_saved_tensors_default_hooks(False)
        tap = _Tap(again, pack, observe)
        complete = False
        again.start(args, kwargs)
        try:
            with torch.autograd.graph.saved_tensors_hooks(tap.hook, unpack):
                recompute(*args)
            complete = True
        except (_checkpoint._StopRecomputationError, _checkpoint.CheckpointError):
            complete = True
            raise
        finally:
            tap.close()
            again.end(complete)
        return None

    return recompute_fn


def install() -> None:
    class CheckpointHook(_checkpoint._checkpoint_hook):  # type: ignore[misc]
        """PyTorch enters this around the forward pass, from the generator that has its inputs."""

        @hidden_from_compiler
        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            self._open: tuple[Pass, Frontier, _Tap] | None = None
            with Shield():
                call = sys._getframe(1).f_locals
                args, kwargs = call["args"], call["kwargs"]
                forward = first_pass(call["fn"], args, kwargs, call["preserve_rng_state"])
                if forward is None:
                    return
                frontier = Frontier(forward)
                tap = _Tap(forward, self.pack_hook, frontier.saved)  # type: ignore[has-type]
                frame.recompute_fn = _recomputing(
                    frame.recompute_fn, forward.segment, frontier.recorded, kwargs
                )
                self.pack_hook, self._open = tap.hook, (forward, frontier, tap)
                forward.start(args, kwargs)

        @hidden_from_compiler
        def __exit__(self, *failure: Any) -> None:
            # First, since a signal handler may raise in our code, and a hook that stays on
            # PyTorch's stack breaks every later backward pass.
            super().__exit__(*failure)
            if self._open is None:
                return
            (forward, frontier, tap), self._open = self._open, None
            complete = False
            try:
                tap.close()
                if failure[0] is None:
                    with forward.shield:
                        frontier.close()
                    complete = True
            finally:
                forward.end(complete)

    _checkpoint._checkpoint_hook = CheckpointHook
