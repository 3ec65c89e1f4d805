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

_BACK_ENDS = ("CPU", "CUDA")
_ABOVE = "BackendSelect"
_Key = torch._C.DispatchKey
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

#: A registration ends when its library is freed. Hooks stay for good, since removing one may race
#: with a call of it.
_libraries: list[torch.library.Library] = []
#: What the dispatcher calls for each operator and key. Its function may change at any time.
_slots: dict[tuple[str, str], hook_time.Timed] = {}


def hidden_from_compiler(function: Function) -> Function:
    """Keep Dynamo out of the function and all that it calls, at no cost per call."""
    if (code := getattr(function, "__code__", None)) is None:
        return function
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return function


def intercept(operator: str, wrap: Callable[[Kernel], Kernel], *, shared: bool = False) -> None:
    """Replace the operator's kernel on each back end that has one by `wrap(kernel)`.

    Both take the dispatch key set and then the operator's arguments. A later call for the same
    operator wraps the earlier one's kernel, and is safe while other threads compute. With `shared`,
    a kernel that PyTorch has for all back ends counts as each one's.
    """
    if (target := _find(operator)) is None:
        return
    if (operator, _ABOVE) in _slots or _has_python_kernel(operator):
        _hook(operator, _ABOVE, functools.partial(_on_dense_tensors, wrap), _redispatching(target))
        return
    shared = shared and _has_kernel(operator, "CompositeExplicitAutograd")
    for key in _BACK_ENDS:
        if shared or _has_kernel(operator, key):
            _hook(operator, key, wrap, torch.library.get_kernel(operator, key).call_boxed)


def observe(operator: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Like `intercept`, but one level above the back ends, where the call can release the GIL.

    That matters for operators that run long or wait for a device.
    """
    if _has_kernel(operator, _ABOVE):
        intercept(operator, wrap)
    elif any(_has_kernel(operator, key) for key in _BACK_ENDS):
        _hook(operator, _ABOVE, wrap, _redispatching(_find(operator)))


def _find(operator: str) -> Any:
    namespace, _, name = operator.partition("::")
    packet, _, overload = name.partition(".")
    overloads = getattr(getattr(torch.ops, namespace), packet, None)
    return getattr(overloads, overload or "default", None)


def _has_python_kernel(operator: str) -> bool:
    """Such a kernel cannot be wrapped in its place: its owner may remove it, and under a dispatch
    mode or for a tensor subclass, calling it calls the newest one in Python, which is ours."""
    registered = (
        f"{operator.replace('::', '/')}/{key}" in torch.library._impls
        for key in _BACK_ENDS
        if (operator, key) not in _slots
    )
    return any(registered) and not _has_kernel(operator, _ABOVE)


def _redispatching(target: Any) -> Kernel:
    def below(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return target.redispatch(keyset.remove(_Key.BackendSelect), *args, **kwargs)

    return below


def _on_dense_tensors(wrap: Callable[[Kernel], Kernel], original: Kernel) -> Kernel:
    """Meta, sparse and other tensors pass a hook above the back ends too."""
    kernel = wrap(original)

    def choose(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dense = keyset.remove(_Key.BackendSelect).highestPriorityTypeId().name in _BACK_ENDS
        return (kernel if dense else original)(keyset, *args, **kwargs)

    return choose


def _hook(operator: str, key: str, wrap: Callable[[Kernel], Kernel], original: Kernel) -> None:
    if slot := _slots.get((operator, key)):
        slot.function = hidden_from_compiler(wrap(slot.function))
        return
    kernel = hidden_from_compiler(wrap(hook_time.as_program(original)))
    slot = _slots[operator, key] = hook_time.as_hook(kernel)
    namespace, _, name = operator.partition("::")
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    if key == _ABOVE:
        library.impl(name, slot, key, with_keyset=True)
        return
    # A back end's kernel has no keys below it, and the dispatcher is slow to pass them.
    keyset = torch._C.DispatchKeySet(getattr(_Key, key))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, functools.partial(slot, keyset), key, allow_override=True)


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
