"""Says which calls our kernels take. Every reason is fixed text, for the report."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.sensors.scores import operators, trial

#: The compiler traces with these.
_TRACED = (FakeTensor, FunctionalTensor)
_PLAIN = (Tensor, torch.nn.Parameter, *_TRACED)
_FP32 = torch.finfo(torch.float32)
_TAG = "|aegis-sdc-attention"


def is_asked_for() -> bool:
    session = runtime.current()
    return session is not None and session.settings.attention == "fused"


def tag_compiler_caches(q: Tensor) -> None:
    """Their keys come from the graph before a kernel is chosen, and they outlive the process."""
    if isinstance(q, _TRACED):
        config: Any = torch.compiler.config
        refused = sorted(str(kind) for kind, reason in trial.outcomes.items() if reason)
        ours = f"{_TAG}:{is_asked_for()}:{refused}" if is_asked_for() or refused else ""
        config.cache_key_tag = config.cache_key_tag.partition(_TAG)[0] + ours


def count_fallback(out: Tensor, reason: str) -> Tensor:
    """Counts in the backward pass, as for our own kernels, so a recomputation does not count again.

    A compiled graph runs no hooks, so its call is counted when it is traced.
    """
    if out.grad_fn is not None:
        if isinstance(out, _TRACED):
            operators.current_kernels().count_fallback(reason)
        else:
            out.grad_fn.register_prehook(
                lambda _: operators.current_kernels().count_fallback(reason)
            )
    return out


def misfit(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> str | None:
    """What is wrong with the arguments themselves."""
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (torch.bfloat16, torch.float16):
        return "not bf16 or fp16"
    if not q.ndim == k.ndim == v.ndim == 4 or q.numel() == 0 or k.numel() == 0:
        return "empty, or not four-dimensional"
    if q.shape[3] not in (64, 128) or not q.shape[3] == k.shape[3] == v.shape[3]:
        return "heads not of 64 or 128 channels"
    if k.shape != v.shape or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1] != 0:
        return "shapes that do not match"
    if not q.device == k.device == v.device:
        return "tensors on different devices"
    if scale is not None and not _FP32.tiny <= scale <= _FP32.max:
        return "a scale that is not positive"
    return None


def hindrance(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why well-formed arguments cannot go to our kernels here and now."""
    if any(type(t) not in _PLAIN or t.layout != torch.strided for t in (q, k, v)):
        return "a tensor subclass"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform"
    if torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None:
        return "an export"
    if q.is_cuda and torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms"
    return trial.obstacle(q)
