"""Pairs whole calls of a function by their outputs, which is how reentrant checkpoints work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.sensors.recompute import influences
from aegis_sdc.pytorch.sensors.recompute.graph import Walk
from aegis_sdc.pytorch.sensors.recompute.passes import Pass, Segment, first_pass
from aegis_sdc.pytorch.sensors.recompute.tensors import tensors_in

P = ParamSpec("P")
Result = TypeVar("Result")

_TORCH = "torch.utils.checkpoint"
#: Each has a `CheckpointFunction` whose `forward(ctx, run_function, option, *args)` calls the
#: function and keeps it for `backward`. PyTorch's option is `preserve_rng_state`; the others always
#: restore the generators.
_PACKAGES = (
    _TORCH,
    "megatron.core.",
    "deepspeed.runtime.activation_checkpointing.",
    "transformer_engine.pytorch.",
)
_NAMES = ("CheckpointFunction", "_CheckpointFunction")


class Repeated(Generic[P, Result]):
    """The first call is the forward pass, and each later one is a recomputation."""

    def __init__(
        self, function: Callable[P, Result], name: str | None, restores_random_state: bool
    ) -> None:
        self._function = function
        self._name = name
        self._restores_random_state = restores_random_state
        self._called = False
        self._segment: Segment | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result:
        if torch.compiler.is_compiling() or (current := self._next_pass(args, kwargs)) is None:
            return self._function(*args, **kwargs)
        walk = Walk(current)
        complete = False
        current.start(args, kwargs)
        try:
            result = self._function(*args, **kwargs)
            with current.shield:
                _record_outputs(current, walk, result)
            complete = True
        finally:
            current.end(complete)
        return result

    def _next_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass | None:
        if self._called:
            return None if self._segment is None else self._segment.again()
        self._called = True
        first = first_pass(self._function, args, kwargs, self._restores_random_state, self._name)
        self._segment = None if first is None else first.segment
        return first


def _record_outputs(current: Pass, walk: Walk, result: Any) -> None:
    for number, tensor in enumerate(tensors_in(result)):
        current.activation(number, f"output {number}", tensor)
        if influences.compiled_graphs():
            # The walk notes any compiled code that it passes.
            list(walk.ancestors(tensor.grad_fn))


def _patch(function: Any) -> None:
    if function.__name__ not in _NAMES or not function.__module__.startswith(_PACKAGES):
        return
    forward, is_torch = function.forward, function.__module__ == _TORCH
    if list(inspect.signature(forward).parameters)[:2] != ["ctx", "run_function"]:
        return

    @functools.wraps(forward)
    def paired(ctx: Any, run_function: Any, *args: Any) -> Any:
        protected = runtime.active is not None or runtime.starter is not None
        if protected and not torch.compiler.is_compiling() and any(ctx.needs_input_grad):
            run_function = Repeated(run_function, None, not is_torch or bool(args[0]))
        return forward(ctx, run_function, *args)

    function.forward = staticmethod(paired)


def install() -> None:
    """Patch the functions that exist, and the others as their classes are defined."""
    base: Any = torch.autograd.Function
    for function in base.__subclasses__():
        _patch(function)
    earlier = vars(base).get("__init_subclass__")

    def on_subclass(cls: Any, /, **options: Any) -> None:
        inherited = super(base, cls).__init_subclass__
        (inherited if earlier is None else earlier.__get__(None, cls))(**options)
        _patch(cls)

    base.__init_subclass__ = classmethod(on_subclass)
