"""The two passes as PyTorch operators, which autograd and the compiler know."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from aegis_sdc import _native
from aegis_sdc._native import scores as native
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.interception import hidden_from_compiler

_FORM = "float scale, bool causal, Tensor? query_starts, Tensor? key_starts"


class Forward:
    """What a forward pass leaves for its backward pass."""

    _numbers = itertools.count(1)
    #: By the storage of a log-sum-exp, so that an entry lives only as long as that does.
    by_result: ClassVar["weakref.WeakKeyDictionary[Any, Forward]"] = weakref.WeakKeyDictionary()
    by_number: ClassVar["weakref.WeakValueDictionary[int, Forward]"] = weakref.WeakValueDictionary()

    def __init__(self, receipt: native.Receipt, tensors: Sequence[Tensor], lse: Tensor) -> None:
        self.receipt = receipt
        self.number = next(self._numbers)
        self._places = [(weakref.ref(t.untyped_storage()), t.data_ptr()) for t in tensors]
        self.by_result[lse.untyped_storage()] = self.by_number[self.number] = self

    def used(self, tensors: Sequence[Tensor]) -> bool:
        """An address alone proves nothing, since the allocator gives it out again."""
        return all(
            storage() is tensor.untyped_storage() and address == tensor.data_ptr()
            for (storage, address), tensor in zip(self._places, tensors, strict=True)
        )


@functools.cache
def unguarded_kernels() -> native.Kernels:
    _native.use_exchange_table(torch.Tensor.__dlpack_c_exchange_api__)
    return native.Kernels()


def current_kernels() -> native.Kernels:
    session = runtime.current()
    return unguarded_kernels() if session is None else session.sensors["scores"]


def _addressable(tensor: Tensor) -> Tensor:
    if native.can_address(tensor) and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _result_like(tensor: Tensor) -> Tensor:
    """In the input's order of axes, as models expect of PyTorch's kernels."""
    result = torch.empty_like(tensor)
    return result if result.stride(-1) == 1 else tensor.new_empty(tensor.shape)


def _starts(
    q: Tensor, query_starts: Tensor | None, key_starts: Tensor | None
) -> tuple[Tensor, ...]:
    given = [starts for starts in (query_starts, key_starts) if starts is not None]
    for starts in given:
        if (starts.dtype, starts.device, starts.ndim) != (torch.int32, q.device, 1):
            raise ValueError("the starts of sequences must be int32 vectors on the query's device")
    if given and (len(given) != 2 or given[0].shape != given[1].shape):
        raise ValueError("queries and keys must have equally many sequences")
    return tuple(starts.contiguous() for starts in given)


def forward_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _result_like(q), q.new_empty((*q.shape[:3], 1), dtype=torch.float32)


def backward_results(_: Tensor, q: Tensor, k: Tensor, v: Tensor, *__: object) -> tuple[Tensor, ...]:
    return _result_like(q), _result_like(k), _result_like(v)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    checked: bool,
) -> tuple[Tensor, Tensor]:
    kernels = current_kernels()
    out, lse = forward_results(q)
    tensors = (*map(_addressable, (q, k, v)), out, lse)
    starts = _starts(q, query_starts, key_starts)
    call = native.Call(tensors, scale, causal, starts)
    if checked and (session := runtime.active) is not None:
        Forward(kernels.forward(call, *session.locate()), (q, k, v, out), lse)
    else:
        kernels.infer(call)
    return out, lse


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    causal: bool,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    first_number: int,
) -> tuple[Tensor, ...]:
    kernels = current_kernels()
    grads = backward_results(grad_out, q, k, v)
    tensors = (*map(_addressable, (q, k, v, out)), lse.contiguous(), _addressable(grad_out), *grads)
    starts = _starts(q, query_starts, key_starts)
    call = native.Call(tensors, scale, causal, starts)
    forward = Forward.by_result.get(lse.untyped_storage())
    first = Forward.by_number.get(first_number)
    call.same_memory = forward is not None and forward.used((q, k, v, out))
    kernels.backward(call, forward.receipt if forward else None, first.receipt if first else None)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.scale, ctx.causal, query_starts, key_starts, _ = inputs
    out, lse = output
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)
    # A checkpoint replaces what is saved by its recomputation, but leaves this alone.
    ctx.first = Forward.by_result.get(lse.untyped_storage()) if type(lse) is Tensor else None
    ctx.save_for_backward(q, k, v, out, lse, query_starts, key_starts)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 8
    *tensors, query_starts, key_starts = ctx.saved_tensors
    form = ctx.scale, ctx.causal, query_starts, key_starts
    grads = backward(grad_out, *tensors, *form, ctx.first.number if ctx.first else 0)
    return *grads, *(None,) * 5


def _refuse_second_derivative(*_: object) -> None:
    raise RuntimeError("fused attention has no second derivative; use sdpa_kernel(SDPBackend.MATH)")


library = torch.library.Library("aegis_sdc", "FRAGMENT")


def _define(name: str, schema: str, kernel: Any, results: Any) -> Any:
    # A forward pass keeps memory that a CUDA graph's pool would not know of.
    library.define(name + schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag))
    for key in ("CPU", "CUDA"):
        library.impl(name, hidden_from_compiler(kernel), key)
    torch.library.register_fake(f"aegis_sdc::{name}", results, lib=library)
    return getattr(torch.ops.aegis_sdc, name).default


forward = _define(
    "attention_forward",
    f"(Tensor q, Tensor k, Tensor v, {_FORM}, bool checked) -> (Tensor, Tensor)",
    _forward,
    forward_results,
)
backward = _define(
    "attention_backward",
    "(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_FORM}, int first) -> (Tensor, Tensor, Tensor)",
    _backward,
    backward_results,
)
torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=library)
torch.library.register_autograd(backward, _refuse_second_derivative, lib=library)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
) -> Tensor:
    """Takes tensors as (batch, heads, positions, channels)."""
    scale = int(q.shape[-1]) ** -0.5 if scale is None else scale
    form = scale, causal, query_starts, key_starts
    out: Tensor = forward(q, k, v, *form, needs_gradient(q, k, v))[0]
    return out
