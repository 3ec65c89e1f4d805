"""Sends `scaled_dot_product_attention` to our kernels, below autocast and above autograd."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from aegis_sdc._native.attention import inside
from aegis_sdc.pytorch.interception import Kernel, hidden_from_compiler
from aegis_sdc.pytorch.sensors.scores import forms, operators

_OPERATOR = "scaled_dot_product_attention"


def _obstacle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    gqa: bool,
) -> str | None:
    if mask is not None:
        return "a mask or bias"
    if dropout != 0:
        return "dropout"
    if not (torch._C._get_flash_sdp_enabled() or (q.is_cuda and torch._C._get_cudnn_sdp_enabled())):
        return "another back end was asked for"
    if any(tensor.is_nested for tensor in (q, k, v)):
        return "a tensor subclass"
    if (reason := forms.misfit(q, k, v, scale)) is not None:
        return reason
    if not gqa and q.shape[1] != k.shape[1]:
        return "shapes that do not match"
    return forms.hindrance(q, k, v)


def _routing(original: Kernel) -> Kernel:
    def kernel(
        keyset: object,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        fused = not inside() and forms.is_asked_for()
        reason = _obstacle(q, k, v, attn_mask, dropout_p, scale, enable_gqa) if fused else None
        forms.tag_compiler_caches(q)
        if fused and reason is None:
            return operators.attend(q, k, v, scale, is_causal)
        out = original(
            keyset, q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return out if reason is None else forms.count_fallback(out, reason)

    return hidden_from_compiler(kernel)


@functools.cache
def install() -> torch.library.Library:
    """The cache keeps the library, and with it the registration."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        original = torch.library.get_kernel(f"aten::{_OPERATOR}", key).call_boxed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(_OPERATOR, _routing(original), key, with_keyset=True, allow_override=True)
    # A compilation before this one has left PyTorch's Python dispatcher its own choice of kernel.
    getattr(torch.ops.aten, _OPERATOR).default._dispatch_cache.clear()
    return library
