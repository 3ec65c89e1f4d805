"""Compares our kernels with PyTorch's before they are first used on a device."""

import itertools
import threading

import torch
from torch import Tensor

from aegis_sdc._native import scores as native
from aegis_sdc._native.attention import run_inside
from aegis_sdc.pytorch.sensors.scores import operators
from aegis_sdc.signals import pass_on_if_from_a_handler

Kind = tuple[torch.device, torch.dtype, int]

#: More than one block, and a multiple of no tile.
_TOKENS = 203
#: In units of rounding. Healthy kernels stay below a third of either.
_MOST_RMS_DIFFERENCE, _MOST_DIFFERENCE = 4, 8
_MOST_RESIDUAL = 16

#: For each kind that has been tried: why the kernels are not used, or None.
outcomes: dict[Kind, str | None] = {}
_NO_KERNELS = "no kernels for this device"
_DISAGREE = "the kernels failed their comparison with PyTorch's"


def obstacle(q: Tensor) -> str | None:
    """Why our kernels do not take queries of this kind. The first call waits for the device."""
    kind = q.device, q.dtype, int(q.shape[-1])
    if kind not in outcomes:
        if q.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "first used in a CUDA graph"
        # A new thread has none of the caller's state: autocast, hooks, tracing or a checkpoint.
        thread = threading.Thread(target=_try, args=(kind, operators.current_kernels()))
        try:
            thread.start()
        except RuntimeError as error:
            pass_on_if_from_a_handler(error)
            outcomes[kind] = "the kernels could not be compared with PyTorch's"
        else:
            thread.join()
    return outcomes[kind]


def _try(kind: Kind, kernels: native.Kernels) -> None:
    try:
        with torch.autograd.set_multithreading_enabled(False):
            outcomes[kind] = run_inside(_compare, kind, (), {})
    except Exception as error:  # Whatever went wrong, PyTorch's kernel still works.
        outcomes[kind] = _DISAGREE
        kernels.warn("fused attention is not used", f"on {kind[0]}, in {kind[1]}: {error}")


def _compare(kind: Kind) -> str | None:
    kernels = operators.unguarded_kernels()
    device, dtype, width = kind
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(2, _TOKENS, heads, width, generator=generator, dtype=dtype, device="cpu")
        .to(device)
        .transpose(1, 2)
        for heads in (2, 1, 1, 2)
    )
    if not kernels.runs_on(q):
        return _NO_KERNELS
    starts = torch.tensor([0, _TOKENS, 2 * _TOKENS], dtype=torch.int32, device=device)
    for causal, packed in itertools.product((False, True), repeat=2):
        ours = _our_results(kernels, (q, k, v, grad), causal, (starts, starts) if packed else ())
        theirs = pytorch_results(q, k, v, grad, causal)
        for name, x, y in zip(("O", "dQ", "dK", "dV"), ours, theirs, strict=True):
            if not _agree(x, y):
                raise ArithmeticError(f"our {name} differs from PyTorch's")
    return None


def pytorch_results(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, causal: bool) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    q, k, v = (tensor.expand_as(q).contiguous() for tensor in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return [out.detach(), *torch.autograd.grad((out * grad).sum(), inputs)]


def _our_results(
    kernels: native.Kernels, inputs: tuple[Tensor, ...], causal: bool, starts: tuple[Tensor, ...]
) -> list[Tensor]:
    q, k, v, grad = (_in_batch_of(1 if starts else 2, tensor) for tensor in inputs)
    out, lse = operators.forward_results(q)
    grads = operators.backward_results(grad, q, k, v)
    call = native.Call((q, k, v, out, lse, grad, *grads), q.shape[-1] ** -0.5, causal, starts)
    if starts:
        kernels.infer(call)
        kernels.backward(call, None, None)
    else:
        residuals = kernels.measure(call)
        if residuals.mismatches or not max(residuals.identities) <= _MOST_RESIDUAL:
            raise ArithmeticError("the kernels fail their own checks")
    return [_in_batch_of(2, result) for result in (out, *grads)]


def _in_batch_of(batch: int, tensor: Tensor) -> Tensor:
    return (
        tensor.transpose(1, 2).reshape(batch, -1, tensor.shape[1], tensor.shape[3]).transpose(1, 2)
    )


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    unit = torch.finfo(ours.dtype).eps / 2
    wanted = theirs.float()
    difference = ours.float() - wanted
    return bool(
        difference.norm() <= _MOST_RMS_DIFFERENCE * unit * wanted.norm()
        and difference.abs().max() <= _MOST_DIFFERENCE * unit * wanted.abs().max()
    )
