"""Transformer Engine's GEMMs, which call cuBLASLt without passing through PyTorch's operators.

Its arguments follow cuBLAS, so the row-major result is B times A: B is our left operand.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc.pytorch.engine_version import unknown_version
from aegis_sdc.pytorch.interception import Kernel, hidden_from_compiler
from aegis_sdc.pytorch.patching import wrap_on_import
from aegis_sdc.pytorch.sensors.products import engine_tensors
from aegis_sdc.pytorch.sensors.products.calls import (
    Call,
    Part,
    UnsupportedError,
    checking,
    new_operator,
)

#: It looks its kernels up in `tex` at each call.
_MODULE = "transformer_engine.pytorch.cpp_extensions.gemm"
#: These take their groups as Transformer Engine's own grouped tensors.
_ONLY_COUNTED = tuple(
    f"te_general_grouped_gemm_for_{form}"
    for form in ("grouped_tensor", "discrete_in", "discrete_out")
)
_TYPE_NAMES = {torch.float32: "kFloat32", torch.float16: "kFloat16", torch.bfloat16: "kBFloat16"}

#: The latest of the arguments that steer cuBLASLt's choice of a kernel, for replays.
_latest: dict[str, int] = {}


def _refuse(what: str, condition: Any) -> None:
    if condition:
        raise UnsupportedError(f"Transformer Engine's {what} is not supported")


def _part(
    left: Any, turn_left: bool, right: Any, turn_right: bool, out_of: Callable[[Any], Any],
    bias: torch.Tensor | None, accumulate: bool, promotes: bool,
    alpha: float = 1.0, beta: float = 1.0,
) -> Part:  # fmt: skip
    """An operand is turned if its lines are its columns. `out_of` takes the result, or None."""
    like, rows, depth = engine_tensors.measure(left, turn_left)
    _, columns, _ = engine_tensors.measure(right, turn_right)

    def output(result: Any = None) -> torch.Tensor:
        return engine_tensors.plain(out_of(result)).view(rows, columns)

    def describe(result: Any) -> Call:
        a = engine_tensors.operand(left, turn_left)
        b = engine_tensors.operand(right, turn_right)
        out = output(result)
        addend = out if accumulate else None if bias is None else bias.expand(rows, columns)
        return Call(
            a, b, out, addend, alpha, beta, fast_accumulation=not promotes, always_tf32=True
        )

    _refuse("bias with accumulation", accumulate and bias is not None)
    flops = 2 * rows * columns * depth
    overwritten = output if accumulate else None
    return Part(like.get_device(), turn_left, columns, flops, describe, overwritten)


def _generic(
    right: Any, transa: bool, left: Any, transb: bool, out: Any, quantizer: Any, out_dtype: Any,
    bias: Any, bias_type: Any, gelu: bool, gelu_in: Any, grad: bool, workspace: Any,
    workspace_size: int, accumulate: bool, promotes: bool, /, *, comm_overlap: Any = None,
    comm_type: Any = None, extra_output: Any = None, bulk_overlap: bool = False,
    alpha: float = 1.0, beta: float | None = None,
) -> list[Part]:  # fmt: skip
    _refuse("version", unknown_version())
    _refuse("overlap of communication", comm_overlap is not None)
    _refuse("GELU epilogue", gelu)
    _refuse("quantized output", quantizer is not None)
    _refuse("accumulation without an output", accumulate and out is None)
    _latest["workspace"] = int(workspace_size)

    def out_of(result: Any) -> Any:
        return result[0] if out is None else out

    # In a gradient, a bias only asks for its own gradient.
    given = left, transb, right, not transa, out_of, None if grad else bias, accumulate, promotes
    part = _part(*given, float(alpha), float(beta) if accumulate and beta is not None else 1.0)
    if part.flops == 0:
        raise UnsupportedError("nothing to multiply")
    return [part]


def _grouped(
    rights: Any, transa: bool, lefts: Any, transb: bool, outs: Any, out_dtype: Any, splits: Any,
    biases: Any, bias_type: Any, single_output: bool, gelu_outs: Any, grad: bool, workspaces: Any,
    workspace_size: int, accumulate: bool, promotes: bool, sms: int, /,
) -> list[Part]:  # fmt: skip
    _refuse("version", unknown_version())
    _refuse("GELU epilogue", gelu_outs[0].numel())
    _latest.update(group_workspace=int(workspace_size), streams=len(workspaces), sms=int(sms))
    heights = (engine_tensors.measure(left, transb)[1] for left in lefts)
    starts = [0, *itertools.accumulate(heights)] if single_output else []

    def out_of(group: int, _: Any) -> Any:
        if not single_output:
            return outs[group]
        return engine_tensors.plain(outs[0])[starts[group] : starts[group + 1]]

    parts = []
    for group, (left, right, bias) in enumerate(zip(lefts, rights, biases, strict=True)):
        added = None if grad or bias.numel() == 0 else bias
        output = functools.partial(out_of, group)
        parts.append(_part(left, transb, right, not transa, output, added, accumulate, promotes))
    return [part for part in parts if part.flops > 0]


def _replay(grouped: bool, call: Call) -> None:
    tex = sys.modules[_MODULE].tex
    left, transb = engine_tensors.from_operand(call.a, tex)
    right, turn_right = engine_tensors.from_operand(call.b, tex)
    operands = right, not turn_right, left, transb
    out, promotes = call.out[0], not call.fast_accumulation
    accumulate = call.addend is not None and call.addend.data_ptr() == out.data_ptr()
    bias = None if call.addend is None or accumulate else call.addend[0, 0]
    out_type, bias_type = (
        getattr(tex.DType, _TYPE_NAMES[torch.bfloat16 if x is None else x.dtype])
        for x in (out, bias)
    )
    size = _latest["group_workspace" if grouped else "workspace"]
    workspace = out.new_empty(size, dtype=torch.uint8)
    if grouped:
        nothing = torch.empty(0)
        tex.te_general_grouped_gemm(
            [right], not turn_right, [left], transb, [out], out_type, [len(out)],
            [nothing if bias is None else bias], bias_type, False, [nothing], False,
            [workspace] * _latest["streams"], size, accumulate, promotes, _latest["sms"],
        )  # fmt: skip
        return
    # Early releases take neither.
    scalars = {"alpha": call.alpha} if call.alpha != 1 else {}
    scalars |= {"beta": call.beta} if accumulate and call.beta != 1 else {}
    epilogue = out, None, out_type, bias, bias_type, False, None, False
    tex.generic_gemm(*operands, *epilogue, workspace, size, accumulate, promotes, **scalars)


def _uncheckable(*_args: Any, **_kwargs: Any) -> list[Part]:
    raise UnsupportedError("Transformer Engine's GEMM on grouped tensors is not supported")


def _hook(name: str, parts_of: Callable[..., list[Part]], grouped: bool) -> None:
    def wrap(original: Kernel) -> Kernel:
        operator = new_operator(f"transformer_engine::{name}", functools.partial(_replay, grouped))
        return hidden_from_compiler(checking(operator, parts_of, original))

    wrap_on_import(_MODULE, f"tex.{name}", wrap)


def install() -> None:
    _hook("generic_gemm", _generic, grouped=False)
    _hook("te_general_grouped_gemm", _grouped, grouped=True)
    for name in _ONLY_COUNTED:
        _hook(name, _uncheckable, grouped=True)
