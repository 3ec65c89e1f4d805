"""How PyTorch's operators lay out the scales of FP8 operands, and the way back for replays."""

from collections.abc import Sequence
from typing import Any

import torch

from aegis_sdc._native.product import Scaling
from aegis_sdc.pytorch.sensors.products.calls import Operand, UnsupportedError

_BLOCK = 128
#: cuBLAS takes this many 128x128 blocks of depth, or a multiple, to a line of scales.
_BLOCK_PADDING = 4
#: By the values of `torch.nn.functional.ScalingType`.
_RECIPES = {
    0: Scaling.TENSOR,
    1: Scaling.LINE,
    4: Scaling.BLOCK_1X128,
    5: Scaling.BLOCK_128X128,
}
_RECIPE_OF = {scaling: recipe for recipe, scaling in _RECIPES.items()}
UNKNOWN = "FP8 scales of this format are not supported"


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _shape_of(scaling: Scaling, values: torch.Tensor) -> tuple[int, int]:
    lines, depth = values.shape[-2:]
    return {
        Scaling.TENSOR: (1, 1),
        Scaling.LINE: (lines, 1),
        Scaling.BLOCK_1X128: (lines, _blocks(depth)),
        Scaling.BLOCK_128X128: (_blocks(lines), _blocks(depth)),
    }[scaling]


def _checked(values: torch.Tensor, scales: torch.Tensor, scaling: Scaling) -> Operand:
    """cuBLAS reads scales by their address alone, so their strides must say the same."""
    lines, depth = _shape_of(scaling, values)
    if scaling == Scaling.BLOCK_128X128:
        padded = -(-depth // _BLOCK_PADDING) * _BLOCK_PADDING
        fits = scales.shape in ((lines, depth), (lines, padded))
        strides = padded, 1
    else:
        fits, strides = scales.shape == (lines, depth), (1, lines)
    dimensions = zip(scales.shape, scales.stride(), strides, strict=True)
    in_place = all(size == 1 or stride == wanted for size, stride, wanted in dimensions)
    if not (fits and in_place and scales.dtype == torch.float32):
        raise UnsupportedError(UNKNOWN)
    return Operand(values, scales, scaling)


def by_shape(a: torch.Tensor, b: torch.Tensor, of_a: Any, of_b: Any) -> tuple[Operand, Operand]:
    """For `_scaled_mm`, which tells the scaling from the shapes."""
    if of_a.numel() == of_b.numel() == 1:
        of_a, of_b = of_a.view(1, 1), of_b.view(1, 1)

    def operand(values: torch.Tensor, scales: torch.Tensor) -> Operand:
        # Where two scalings have one shape, they mean the same.
        for scaling in _RECIPE_OF:
            if scales.shape == _shape_of(scaling, values):
                return _checked(values, scales, scaling)
        raise UnsupportedError(UNKNOWN)

    return operand(a, of_a), operand(b.mT, of_b.mT)


def scaling_of(scales: Sequence[Any], recipes: Sequence[int], swizzles: Sequence[int]) -> Scaling:
    if len(scales) != 1 or len(recipes) != 1 or recipes[0] not in _RECIPES or any(swizzles):
        raise UnsupportedError(UNKNOWN)
    return _RECIPES[recipes[0]]


def by_recipe(values: torch.Tensor, scales: torch.Tensor, scaling: Scaling) -> Operand:
    """For `_scaled_mm_v2`."""
    if scaling in (Scaling.TENSOR, Scaling.LINE):
        scales = scales.view(-1, 1)
    return _checked(values, scales.mT if scaling == Scaling.BLOCK_128X128 else scales, scaling)


def to_recipe(operand: Operand, right: bool) -> torch.Tensor:
    scales: torch.Tensor = operand.scales[0]
    turned = operand.scaling == Scaling.BLOCK_128X128 or (right and operand.scaling == Scaling.LINE)
    return scales.mT if turned else scales


def with_recipe(operand: Operand, scales: torch.Tensor) -> tuple[list[Any], ...]:
    """The three arguments that describe an operand's scales to the `_v2` operators."""
    return [scales], [_RECIPE_OF[operand.scaling]], [0]


def by_group(values: torch.Tensor, scales: torch.Tensor, groups: int) -> Operand:
    """A scale for each line, in each of `groups` groups."""
    shape = (groups * values.shape[-2],) if values.dim() == 2 else values.shape[:2]
    if scales.dtype != torch.float32 or scales.shape != shape or not scales.is_contiguous():
        raise UnsupportedError(UNKNOWN)
    return Operand(values, scales.view(-1, values.shape[-2], 1), Scaling.LINE)
