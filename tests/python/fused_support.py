"""Inputs for fused attention, and both of its passes."""

import torch
from torch.nn.functional import scaled_dot_product_attention

RESULTS = ("O", "dQ", "dK", "dV")


def tensors(device, queries=150, keys=None, width=64, dtype=torch.bfloat16, batch=1, heads=(4, 2)):
    """Q, K, V and dO, laid out as in a model."""
    keys = keys or queries
    shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1]), (queries, heads[0])
    return [torch.randn(batch, *s, width).to(device, dtype).transpose(1, 2) for s in shapes]


def sdpa(q, k, v, is_causal=True, **options):
    return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True, **options)


def both_passes(attend, given, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in given[:3]]
    out = attend(*inputs, **options)
    (out * given[3]).sum().backward()
    return [out.detach(), *(tensor.grad for tensor in inputs)]


def repeatable(results):
    """A GPU sums dQ in no fixed order."""
    return [results[0], *results[2:]] if results[0].is_cuda else results


def scores_coverage(guard):
    return guard.report()["coverage"]["scores"]


def is_quiet(guard):
    report = guard.report()
    return not (
        report["findings"] or report["dismissed"] or report["unsettled"] or report["warnings"]
    )
