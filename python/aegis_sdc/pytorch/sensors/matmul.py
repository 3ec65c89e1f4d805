"""Maps PyTorch's matmul operators to the matmul sensor."""

import functools
from typing import Any

import torch

from aegis_sdc._native import matmul as native
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.interception import Kernel, hidden_from_compiler, intercept
from aegis_sdc.pytorch.session import Session

_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")
_CHECKED = {
    "mm": ("", ".out"),
    "bmm": ("", ".out"),
    "addmm": ("", ".out", "_"),
    "baddbmm": ("", ".out", "_"),
}
_ONLY_COUNTED = tuple(
    name + overload
    for name in ("_addmm_activation", "_int_mm", "addbmm")
    for overload in ("", ".out")
)


@hidden_from_compiler
def own_kernel(
    a: torch.Tensor,
    b: torch.Tensor,
    addend: torch.Tensor | None,
    out: torch.Tensor,
    alpha: float,
    beta: float,
) -> None:
    """Run PyTorch's kernel for a trial or a replay, unseen by the program's own modes."""
    batched = a.dim() == 3
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if addend is None:
            wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
            (torch.bmm if batched else torch.mm)(a, b, out=out, **wider)
        elif addend.data_ptr() == out.data_ptr():
            (out.baddbmm_ if batched else out.addmm_)(a, b, alpha=alpha, beta=beta)
        else:
            (torch.baddbmm if batched else torch.addmm)(
                addend, a, b, alpha=alpha, beta=beta, out=out
            )


@hidden_from_compiler
def new_output(args: tuple[Any, ...], empty: torch.Tensor | None) -> torch.Tensor | None:
    """The tensor that PyTorch would have returned, or None if only PyTorch can make it.

    The arguments begin with the dispatch key set.
    """
    with torch._C.DisableTorchFunction():
        if _NAMED_TENSORS and any(tensor.has_names() for tensor in args[1:]):
            return None
        a, b = args[-2:]
        shape = (*a.shape[:-1], b.shape[-1])
        return a.new_empty(shape) if empty is None else empty.resize_(shape)


@hidden_from_compiler
def _current_hook() -> native.Hook | None:
    return None if (session := runtime.current()) is None else session.sensors["matmul"]


def _counting(reason: str, original: Kernel) -> Kernel:
    def kernel(keyset: object, *args: Any, **kwargs: Any) -> Any:
        if (session := runtime.current()) is not None:
            session.sensors["matmul"].count_unchecked(reason)
        return original(keyset, *args, **kwargs)

    return kernel


def attach(session: Session) -> native.Hook:
    return native.Hook(session, session.native, own_kernel, new_output)


def install() -> None:
    for name, suffixes in _CHECKED.items():
        for suffix in suffixes:
            operator = f"aten::{name}{suffix}"
            rank = 3 if name.startswith("b") else 2
            form = native.Form(operator.removesuffix(".out"), rank, "add" in name, suffix == "_")
            intercept(
                operator, functools.partial(native.Kernel, form, vars(runtime), _current_hook)
            )
    for name in _ONLY_COUNTED:
        reason = f"aten::{name.removesuffix('.out')} is not supported"
        intercept(f"aten::{name}", functools.partial(_counting, reason))
