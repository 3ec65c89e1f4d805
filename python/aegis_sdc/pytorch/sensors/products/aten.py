"""PyTorch's FP8, grouped and mixed-type matmuls.

The adapters take the operators' own arguments, after the dispatch key set.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aegis_sdc._native.product import Scaling, Split
from aegis_sdc.pytorch.interception import intercept
from aegis_sdc.pytorch.sensors.products import scales
from aegis_sdc.pytorch.sensors.products.calls import (
    Call,
    Operand,
    Part,
    UnsupportedError,
    checking,
    new_operator,
)

Tensor = torch.Tensor
_aten: Any = torch.ops.aten

#: By the ranks of the operands.
_SPLITS = {(2, 3): Split.ROWS, (3, 2): Split.COLUMNS, (2, 2): Split.DEPTH, (3, 3): Split.NONE}
#: From Hopper on, `_grouped_mm` may have a kernel of its own for 16-bit types.
_HOPPER = (9, 0)


@functools.cache
def _may_have_grouped_kernel(gpu: int) -> bool:
    return gpu >= 0 and torch.cuda.get_device_capability(gpu) >= _HOPPER


def loops_over_groups(a: Tensor) -> bool:
    """Whether `_grouped_mm` calls `mm` for each group, which shows more than its own result."""
    return a.is_cuda if a.dtype == torch.float32 else not _may_have_grouped_kernel(a.get_device())


def multiplies_in_fp32(a: Tensor, out_dtype: torch.dtype | None) -> bool:
    """Whether `_scaled_mm` calls `mm` in fp32, which shows more than its rounded result."""
    return a.is_cpu and out_dtype != torch.float32 and not _has_fp8_kernel()


@functools.cache
def _has_fp8_kernel() -> bool:
    return bool(torch._C._cpu._init_amx())


def _part(
    a: Tensor, b: Tensor, describe: Callable[[Tensor], Call], over_tokens: bool | None = None
) -> list[Part]:
    left, right = a.shape, b.shape
    flops = 2 * a.numel() * right[-1]
    if flops == 0:
        raise UnsupportedError("nothing to multiply")
    if len(left) > len(right):
        flops //= left[0]
    if over_tokens is None:
        over_tokens = a.stride(-2) == 1 and a.stride(-1) != 1
    return [Part(a.get_device(), over_tokens, right[-1], flops, describe)]


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} is not supported")


def _expanded(addend: Tensor | None, out: Tensor) -> Tensor | None:
    return None if addend is None else addend.expand(out.shape)


def _mixed(_: Any, a: Tensor, b: Tensor, dtype: Any, *, out: Any = None) -> list[Part]:
    return _part(a, b, lambda result: Call(Operand(a), Operand(b.mT), result))


def _mixed_add(
    _: Any, addend: Tensor, a: Tensor, b: Tensor, dtype: Any, *,
    beta: float = 1, alpha: float = 1, out: Tensor | None = None,
) -> list[Part]:  # fmt: skip
    def describe(result: Tensor) -> Call:
        added = _expanded(addend, result)
        return Call(Operand(a), Operand(b.mT), result, added, float(alpha), float(beta))

    in_place = out is not None and out.data_ptr() == addend.data_ptr()
    (part,) = _part(a, b, describe)
    return [part._replace(overwritten=lambda: addend) if in_place else part]


def _replay_mixed(name: str, call: Call) -> None:
    group = slice(None) if name.startswith("b") else 0
    a, b, out = call.a.values[group], call.b.values[group].mT, call.out[group]
    operator = getattr(_aten, name).dtype_out
    if "add" in name:
        addend = out if call.addend is None else call.addend[group]
        operator(addend, a, b, out.dtype, beta=call.beta, alpha=call.alpha, out=out)
    else:
        operator(a, b, out.dtype, out=out)


def _scaled(
    _: Any, a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Tensor | None = None,
    scale_result: Any = None, out_dtype: Any = None, fast: bool = False, *, out: Any = None,
) -> list[Part]:  # fmt: skip
    def describe(result: Tensor) -> Call:
        operands = scales.by_shape(a, b, of_a, of_b)
        return Call(*operands, result, _expanded(bias, result), fast_accumulation=fast)

    if multiplies_in_fp32(a, out_dtype):
        return []
    _refuse(scale_result=scale_result)
    return _part(a, b, describe)


def _bias_of(call: Call) -> Tensor | None:
    return None if call.addend is None else call.addend[0, 0]


def _replay_scaled(call: Call) -> None:
    a, b, out = call.a, call.b, call.out[0]
    given = a.values[0], b.values[0].mT, a.scales[0], b.scales[0].mT, _bias_of(call), None
    _aten._scaled_mm.out(*given, out.dtype, call.fast_accumulation, out=out)


def _scaled_v2(
    _: Any, a: Tensor, b: Tensor, of_a: Any, recipe_a: Any, swizzle_a: Any,
    of_b: Any, recipe_b: Any, swizzle_b: Any, bias: Tensor | None, out_dtype: Any,
    contraction_dim: Sequence[int] = (), fast: bool = False, *, out: Any = None,
) -> list[Part]:  # fmt: skip
    def describe(result: Tensor) -> Call:
        operands = scales.by_recipe(a, of_a[0], left), scales.by_recipe(b.mT, of_b[0], right)
        return Call(*operands, result, _expanded(bias, result), fast_accumulation=fast)

    if multiplies_in_fp32(a, out_dtype):
        return []
    _refuse(contraction_dim=contraction_dim or None)
    left = scales.scaling_of(of_a, recipe_a, swizzle_a)
    right = scales.scaling_of(of_b, recipe_b, swizzle_b)
    return _part(a, b, describe)


def _replay_scaled_v2(call: Call) -> None:
    a, b, out = call.a, call.b, call.out[0]
    of_a = scales.with_recipe(a, scales.to_recipe(a, right=False))
    of_b = scales.with_recipe(b, scales.to_recipe(b, right=True))
    given = a.values[0], b.values[0].mT, *of_a, *of_b, _bias_of(call)
    _aten._scaled_mm_v2.out(*given, out.dtype, [], call.fast_accumulation, out=out)


def _grouped(
    _: Any, a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None,
    out_dtype: Any = None, *, out: Any = None,
) -> list[Part]:  # fmt: skip
    def describe(result: Tensor) -> Call:
        operands = Operand(a), Operand(b.mT)
        return Call(*operands, result, split=split, ends=ends, only_empty_groups=loops)

    split, loops = _SPLITS[a.dim(), b.dim()], loops_over_groups(a)
    if loops and split != Split.DEPTH:
        return []
    _refuse(bias=bias)
    parts = _part(a, b, describe, over_tokens=split is Split.DEPTH)
    return [parts[0]._replace(flops=0, reenters=True)] if loops else parts


def _group_operands(call: Call) -> tuple[Tensor, Tensor]:
    a, b = call.a.values, call.b.values.mT
    return (
        a[0] if call.split in (Split.ROWS, Split.DEPTH) else a,
        b[0] if call.split in (Split.COLUMNS, Split.DEPTH) else b,
    )


def _replay_grouped(call: Call) -> None:
    call.out.copy_(_aten._grouped_mm.default(*_group_operands(call), call.ends))


def _scaled_grouped(
    _: Any, a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, ends: Tensor | None = None,
    bias: Any = None, scale_result: Any = None, out_dtype: Any = None, fast: bool = False,
) -> list[Part]:  # fmt: skip
    def describe(result: Tensor) -> Call:
        groups = len(result) if split == Split.DEPTH else 1
        operands = scales.by_group(a, of_a, groups), scales.by_group(b.mT, of_b, groups)
        return Call(*operands, result, split=split, ends=ends, fast_accumulation=fast)

    split = _SPLITS[a.dim(), b.dim()]
    _refuse(bias=bias, scale_result=scale_result)
    return _part(a, b, describe, over_tokens=split is Split.DEPTH)


def _scaled_grouped_v2(
    _: Any, a: Tensor, b: Tensor, of_a: Any, recipe_a: Any, swizzle_a: Any,
    of_b: Any, recipe_b: Any, swizzle_b: Any, ends: Tensor | None = None, bias: Any = None,
    out_dtype: Any = None, contraction_dim: Sequence[int] = (), fast: bool = False, *,
    out: Any = None,
) -> list[Part]:  # fmt: skip
    _refuse(contraction_dim=contraction_dim or None)
    for given in ((of_a, recipe_a, swizzle_a), (of_b, recipe_b, swizzle_b)):
        if scales.scaling_of(*given) != Scaling.LINE:
            raise UnsupportedError(scales.UNKNOWN)
    return _scaled_grouped(None, a, b, of_a[0], of_b[0], ends, bias, None, out_dtype, fast)


def _replay_scaled_grouped(with_recipes: bool, call: Call) -> None:
    a, b = _group_operands(call)
    of_a, of_b = (
        operand.scales.flatten(values.dim() - 2) for operand, values in ((call.a, a), (call.b, b))
    )
    dtype, fast = call.out.dtype, call.fast_accumulation
    if with_recipes:
        given = *scales.with_recipe(call.a, of_a), *scales.with_recipe(call.b, of_b)
        result = _aten._scaled_grouped_mm_v2.default(a, b, *given, call.ends, None, dtype, [], fast)
    else:
        result = _aten._scaled_grouped_mm(a, b, of_a, of_b, call.ends, None, None, dtype, fast)
    call.out.copy_(result)


_PLAIN, _DTYPE = ("", ".out"), (".dtype", ".dtype_out")
#: Each operator's overloads, adapter and replay.
_OPERATORS: dict[str, tuple[Sequence[str], Callable[..., list[Part]], Callable[[Call], None]]] = {
    "_grouped_mm": (_PLAIN, _grouped, _replay_grouped),
    "_scaled_mm": (_PLAIN, _scaled, _replay_scaled),
    "_scaled_mm_v2": (_PLAIN, _scaled_v2, _replay_scaled_v2),
    "_scaled_grouped_mm": (
        _PLAIN,
        _scaled_grouped,
        functools.partial(_replay_scaled_grouped, False),
    ),
    "_scaled_grouped_mm_v2": (
        _PLAIN,
        _scaled_grouped_v2,
        functools.partial(_replay_scaled_grouped, True),
    ),
    **{
        name: (
            _DTYPE,
            _mixed_add if "add" in name else _mixed,
            functools.partial(_replay_mixed, name),
        )
        for name in ("mm", "bmm", "addmm", "baddbmm")
    },
}


def install() -> None:
    for name, (overloads, parts_of, replay) in _OPERATORS.items():
        operator = new_operator(f"aten::{name}{overloads[0]}", replay)
        for overload in overloads:
            wrap = functools.partial(checking, operator, parts_of)
            intercept(f"aten::{name}{overload}", wrap, shared=True)
