"""The library's description of a product, and the hook that every such operator shares."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from aegis_sdc._native import product as native
from aegis_sdc._native.product import Scaling, Split
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.interception import Kernel
from aegis_sdc.pytorch.session import Session
from aegis_sdc.signals import pass_on_if_from_a_handler, suppress_own

#: What an adapter raises for arguments that it does not expect.
_MISFITS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError)


class UnsupportedError(ValueError):
    """Its message is the reason that the report gives."""


class Operand(NamedTuple):
    #: ([groups,] lines, depth). The lines of the right operand are its columns.
    values: torch.Tensor
    #: ([groups,] blocks of lines, blocks of depth).
    scales: Any = None
    scaling: Scaling = Scaling.NONE


class Call(NamedTuple):
    """The library's `Product`."""

    a: Operand
    b: Operand
    out: torch.Tensor
    addend: torch.Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    split: Split = Split.NONE
    ends: torch.Tensor | None = None
    fast_accumulation: bool = False
    always_tf32: bool = False
    only_empty_groups: bool = False


class Part(NamedTuple):
    """One product of an operator's call. Only `describe` makes tensors, and only if it is drawn."""

    #: The index of its device, or -1 for the CPU.
    gpu: int
    over_tokens: bool
    width: int
    flops: float
    #: Takes the operator's result.
    describe: Callable[[Any], Call]
    #: Returns the output, if the kernel adds to it.
    overwritten: Callable[[], torch.Tensor] | None = None
    #: Whether the matmuls that the kernel makes of it are checked one by one.
    reenters: bool = False


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedError) else "unsupported form"


def new_operator(name: str, replay: Callable[[Call], object]) -> native.Operator:
    """`replay` fills the call's output. Its tensors have a dimension for groups, even of one."""

    def run(members: tuple[Any, ...]) -> None:
        a, b, *rest = members
        with _unseen():
            replay(Call(Operand(*a), Operand(*b), *rest))

    return native.new_operator(name, run)


def _begin(session: Session, parts: Sequence[Part]) -> list[tuple[Part, native.Check]]:
    sensor, where = session.sensors["products"], None
    drawn = []
    for part in parts:
        if sensor.rests(part.gpu, part.flops):
            continue
        where = where or session.locate()
        check = sensor.begin(*where, part.gpu, part.over_tokens, part.width, part.flops)
        if check is None:
            continue
        drawn.append((part, check))
        if part.overwritten is not None:
            # Without the copy, `finish` counts the call as unchecked.
            with suppress_own(*_MISFITS), _unseen():
                check.keep(part.overwritten())
    return drawn


def _finish(operator: native.Operator, part: Part, check: native.Check, result: Any) -> None:
    try:
        with _unseen():
            call = part.describe(result)
            if any(x.values.is_cpu and x.values.is_shared() for x in (call.a, call.b)):
                check.note_race()
    except _MISFITS as error:
        pass_on_if_from_a_handler(error)
        return check.skip(_reason(error))
    return check.finish(operator, call)


def checking(
    operator: native.Operator, parts_of: Callable[..., Sequence[Part]], original: Kernel
) -> Kernel:
    """`parts_of` takes the same arguments as `original`. No parts leave the call to other hooks."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if native.inside() or (session := runtime.current()) is None:
            return original(*args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                parts = parts_of(*args, **kwargs)
        except _MISFITS as error:
            pass_on_if_from_a_handler(error)
            session.sensors["matmul"].count_unchecked(_reason(error))
            parts = ()
        if not parts:
            return original(*args, **kwargs)
        drawn = _begin(session, parts)
        if parts[0].reenters:
            result = original(*args, **kwargs)
        else:
            result = native.run_inside(original, args, kwargs)
        for part, check in drawn:
            _finish(operator, part, check, result)
        return result

    return kernel
