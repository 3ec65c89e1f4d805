"""Fused attention as a plain function."""

import itertools

import torch
from torch import Tensor

from aegis_sdc.pytorch.interception import hidden_from_compiler
from aegis_sdc.pytorch.sensors.scores import forms, operators


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
) -> Tensor:
    """Attention on kernels that check their own work while a guard is open.

    Tensors are (batch, heads, positions, channels), in bf16 or fp16, with 64 or 128 channels. Keys
    and values may have fewer heads. With `is_causal`, query i sees keys 0 to i.

    For packed sequences, the batch is 1 and `query_starts` holds their cumulative lengths, from 0,
    as int32 on the device. `key_starts` defaults to the same. Rows outside every sequence come out
    as zeros.

    Raises ValueError for other forms. Where our kernels cannot run, PyTorch's do.
    """
    key_starts = query_starts if key_starts is None else key_starts
    out: Tensor = _operator(query, key, value, scale, is_causal, query_starts, key_starts)
    return out


def _choose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
) -> Tensor:
    if torch.is_autocast_enabled(device := q.device.type):
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
    if (misfit := forms.misfit(q, k, v, scale)) is not None:
        shapes = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in (q, k, v))
        raise ValueError(f"fused attention cannot take this call: {misfit} ({shapes})")
    if key_starts is not None and (query_starts is None or q.shape[0] != 1):
        raise ValueError("packed sequences need `query_starts`, and a batch of one")
    reason = forms.hindrance(q, k, v)
    forms.tag_compiler_caches(q)
    if reason is None:
        return operators.attend(q, k, v, scale, causal, query_starts, key_starts)
    out = _by_pytorch(q, k, v, scale, causal, query_starts, key_starts)
    # Where PyTorch's function is routed, it counts the call itself.
    return out if forms.is_asked_for() else forms.count_fallback(out, reason)


def _by_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
) -> Tensor:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)

    if query_starts is None or key_starts is None:
        return attend(q, k, v)
    out = torch.zeros_like(q)
    spans = (
        itertools.starmap(slice, itertools.pairwise(s.tolist())) for s in (query_starts, key_starts)
    )
    for rows, keys in zip(*spans, strict=True):
        out[:, :, rows] = attend(q[:, :, rows], k[:, :, keys], v[:, :, keys])
    return out


# As an operator, the choice is made once for each compiled graph, and Dynamo does not look inside.
operators.library.define(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, bool causal, Tensor? query_starts, "
    "Tensor? key_starts) -> Tensor"
)
operators.library.impl("attention", hidden_from_compiler(_choose), "CompositeImplicitAutograd")
_operator = torch.ops.aegis_sdc.attention.default
