"""Puts a kernel of ours in the place of PyTorch's, below autograd."""

import contextlib
import functools
import timeit
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from aegis_sdc._native import hook_time

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

#: A registration ends when its library is freed. Hooks stay for good, since removing one may race
#: with a call of it.
_libraries: list[torch.library.Library] = []
#: What the dispatcher calls for each operator and back end. Its function may change at any time.
_slots: dict[tuple[str, str], hook_time.Timed] = {}


def hidden_from_compiler(function: Function) -> Function:
    """Keep Dynamo out of the function and all that it calls, at no cost per call."""
    if (code := getattr(function, "__code__", None)) is None:
        return function
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function


def intercept(operator: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Replace the operator's kernel on each back end that has one by `wrap(kernel)`.

    Both take the dispatch key set and then the operator's arguments. A later call for the same
    operator wraps the earlier one's kernel, and is safe while other threads compute.
    """
    namespace, _, name = operator.partition("::")
    packet, _, overload = name.partition(".")
    if not hasattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default"):
        return
    for key in ("CPU", "CUDA"):
        if slot := _slots.get((operator, key)):
            slot.function = hidden_from_compiler(wrap(slot.function))
        elif torch._C._dispatch_has_kernel_for_dispatch_key(operator, key):
            own = hook_time.as_program(torch.library.get_kernel(operator, key).call_boxed)
            slot = _slots[operator, key] = hook_time.as_hook(hidden_from_compiler(wrap(own)))
            # A back end's kernel has no keys below it, and the dispatcher is slow to pass them.
            keyset = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            _libraries.append(library := torch.library.Library(namespace, "IMPL"))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(name, functools.partial(slot, keyset), key, allow_override=True)


def observe(operator: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Like `intercept`, but one level above the back ends, where the call can release the GIL.

    That matters for operators that run long or wait for a device.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(operator, "BackendSelect"):
        intercept(operator, wrap)
        return
    if not (has_kernel(operator, "CPU") or has_kernel(operator, "CUDA")):
        return
    namespace, _, name = operator.partition("::")
    packet, _, overload = name.partition(".")
    target = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")

    def below(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return target.redispatch(keyset.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    kernel = hidden_from_compiler(wrap(hook_time.as_program(below)))
    library.impl(name, hook_time.as_hook(kernel), "BackendSelect", with_keyset=True)


@contextlib.contextmanager
def timing_the_crossing() -> Iterator[None]:
    """Around the installation of the hooks: learns what a call pays before our clock can start."""

    def empty_product() -> float:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            empty = torch.empty(0, 0, dtype=torch.float64, device="cpu")
            return min(timeit.repeat(lambda: torch.mm(empty, empty), number=8, repeat=8)) / 8

    unhooked = empty_product()
    yield
    hook_time.set_crossing(max(empty_product() - unhooked, 0))
