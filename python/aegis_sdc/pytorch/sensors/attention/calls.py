"""Turns an operator's arguments into the library's description of a call, and back."""

import weakref
from typing import Any, NamedTuple

import torch

from aegis_sdc._native import attention as native
from aegis_sdc.pytorch.sensors.attention.operators import BY_BACKWARD, Family, Values, operator

_GRADIENTS = ("dq", "dk", "dv")


class Tensors(NamedTuple):
    """As the library takes them: (batch, heads, positions, channels), and then the offsets."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    bias: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    query_starts: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None


def to_library(family: Family, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 3:
        return tensor.transpose(0, 1).unsqueeze(0)
    return tensor if family.heads_first else tensor.transpose(1, 2)


def _to_operator(family: Family, tensor: torch.Tensor, packed: bool) -> torch.Tensor:
    return tensor[0].transpose(0, 1) if packed else to_library(family, tensor)


def _lse_to_library(lse: torch.Tensor, q: torch.Tensor, packed: bool) -> torch.Tensor:
    if packed:
        return lse[None, ..., None]
    # cuDNN adds a last dimension, and the memory-efficient kernel pads the positions.
    return lse if lse.dim() == 4 else lse[..., : q.shape[2], None]


def _gradients(values: Values, result: Any) -> list[Any]:
    """flash-attn writes into its arguments, and PyTorch returns new tensors."""
    in_place = isinstance(result, torch.Tensor)
    return [values[name] for name in _GRADIENTS] if in_place else list(result[:3])


def tensors_of(family: Family, values: Values, result: Any) -> Tensors | None:
    """None for a call that lacks a tensor, or whose layout is not known."""
    given = [values[name] for name in ("q", "k", "v", "grad_out", "out")]
    given += _gradients(values, result)
    if any(tensor is None or tensor.is_nested for tensor in given):
        return None
    packed = given[0].dim() == 3
    starts = values.get("query_starts"), values.get("key_starts")
    if any(packed != (offsets is not None and offsets.numel() > 0) for offsets in starts):
        return None
    q, k, v, grad_out, out, dq, dk, dv = (to_library(family, tensor) for tensor in given)
    if (bias := values.get("bias")) is not None:
        bias = bias.expand(*q.shape[:3], k.shape[2])
    lse = _lse_to_library(values["lse"], q, packed)
    return Tensors(q, k, v, grad_out, bias, out, lse, dq, dk, dv, *(starts if packed else ()))


def _window(values: Values) -> tuple[int, int]:
    left, right = (-1 if values.get(side) is None else values[side] for side in ("left", "right"))
    return left, 0 if values["causal"] else right


def rule_of(family: Family, values: Values, tensors: Tensors) -> native.Rule:
    rule = native.Rule()
    rule.scale = tensors.q.shape[3] ** -0.5 if values["scale"] is None else values["scale"]
    rule.softcap = values.get("softcap", 0.0)
    rule.left, rule.right = _window(values)
    rule.align_ends = family.align_ends
    rule.dropout = values.get("dropout_p", 0.0) > 0
    rule.lse_gradient = values.get("grad_logsumexp") is not None
    if tensors.query_starts is None or tensors.key_starts is None:
        square, alignment_known = tensors.q.shape[2] == tensors.k.shape[2], True
    else:
        square = tensors.query_starts.data_ptr() == tensors.key_starts.data_ptr()
        alignment_known = family.align_ends
    # Kernels clip a window to the number of keys, which matters where there are more queries.
    windowed = rule.left >= 0 or rule.right > 0
    mask_known = square or (not windowed and (alignment_known or rule.right < 0))
    rule.opaque = values.get("alibi_slopes") is not None or not mask_known
    return rule


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Not by address, which the allocator gives again to a tensor that is rebuilt."""
    storage = weakref.ref(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


def fingerprint(values: Values) -> tuple[Any, ...]:
    """Equal in both passes if the backward one gets the forward one's own tensors and options."""
    tensors = (values.get(name) for name in ("q", "k", "v", "bias", "out"))
    return (
        *(x if x is None else identity(x) for x in tensors),
        *_window(values),
        *(values.get(name) for name in ("scale", "softcap", "dropout_p")),
    )


def replay(op: str, given: list[Any], rule: native.Rule) -> None:
    """Run both passes into the given results, unseen by the program's own modes."""
    family, tensors = BY_BACKWARD[op], Tensors(*given)
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        packed = tensors.query_starts is not None
        values: Values = {
            name: _to_operator(family, getattr(tensors, name), packed)
            for name in ("q", "k", "v", "grad_out")
        }
        values |= {
            "bias": tensors.bias,
            "max_q": tensors.q.shape[2],
            "max_k": tensors.k.shape[2],
            "scale": rule.scale,
            "softcap": rule.softcap,
            "causal": rule.right == 0,
            "left": rule.left,
            "right": rule.right,
            "dropout_p": 0.0,
        }
        if tensors.query_starts is not None and tensors.key_starts is not None:
            values["query_starts"] = tensors.query_starts.view(torch.int32)
            values["key_starts"] = tensors.key_starts.view(torch.int32)
        results = operator(family.forward)(values)
        values = dict(zip(family.results.split(), results, strict=False)) | values
        values |= {name: torch.empty_like(values[name[1]]) for name in _GRADIENTS}
        gradients = _gradients(values, operator(family.backward)(values))

        tensors.out.copy_(to_library(family, values["out"]))
        tensors.lse.copy_(_lse_to_library(values["lse"], tensors.q, packed))
        for name, gradient in zip(_GRADIENTS, gradients, strict=True):
            getattr(tensors, name).copy_(to_library(family, gradient))
