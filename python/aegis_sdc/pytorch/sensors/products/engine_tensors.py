"""Reads Transformer Engine's tensors as its kernels do, and builds them again for replays.

One of FP8 holds its bytes as they are, or transposed, or both. An operand is "turned" if its lines
are the columns of the tensor, flattened to two dimensions.
"""

import functools
from typing import Any

import torch

from aegis_sdc._native.product import Scaling
from aegis_sdc.pytorch.sensors.products.calls import Operand, UnsupportedError

_FP8_NAMES = {torch.float8_e4m3fn: "kFloat8E4M3", torch.float8_e5m2: "kFloat8E5M2"}
_FP8_TYPES = {name: dtype for dtype, name in _FP8_NAMES.items()}
#: The classes were renamed in the course of version 2.
_PER_TENSOR = ("Float8TensorStorage", "Float8TensorBase")
_PER_BLOCK = ("Float8BlockwiseQTensorStorage", "Float8BlockwiseQTensorBase")
_UNKNOWN = "Transformer Engine's tensors of this format are not supported"

#: By the names above, as they are met.
_classes: dict[tuple[str, ...], type] = {}


@functools.lru_cache(maxsize=64)
def _family(kind: type) -> tuple[str, ...]:
    """Empty for a plain tensor."""
    if kind in (torch.Tensor, torch.nn.Parameter):
        return ()
    for names in (_PER_TENSOR, _PER_BLOCK):
        for base in kind.__mro__:
            if base.__name__ in names:
                _classes[names] = base
                return names
    raise UnsupportedError(_UNKNOWN)


def _copies(tensor: Any) -> tuple[Any, Any]:
    """The memory that holds it as it is, and transposed. Either may be None."""
    family = _family(tensor.__class__)
    if family is _PER_TENSOR:
        return tensor._data, None if tensor._transpose_invalid else tensor._transpose
    if family is _PER_BLOCK:
        return tensor._rowwise_data, tensor._columnwise_data
    return tensor, None


def measure(tensor: Any, turned: bool) -> tuple[torch.Tensor, int, int]:
    """Its memory, and its numbers of lines and of depth."""
    straight, transposed = _copies(tensor)
    memory, columns = (transposed, 0) if straight is None else (straight, -1)
    width = memory.shape[columns]
    height = memory.numel() // width if width else 0
    return (memory, width, height) if turned else (memory, height, width)


def plain(tensor: Any) -> torch.Tensor:
    """The kernels take every tensor to be contiguous."""
    if _family(tensor.__class__) or not tensor.is_contiguous():
        raise UnsupportedError(_UNKNOWN)
    matrix: torch.Tensor = tensor.view(-1, tensor.shape[-1])
    return matrix


@functools.cache
def _reads_any_layout(device: torch.device) -> bool:
    """Elsewhere FP8 kernels need the copy in which the depth is contiguous."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in (8, 9, 12)


def operand(tensor: Any, turned: bool) -> Operand:
    family = _family(tensor.__class__)
    straight, transposed = _copies(tensor)
    any_layout = family is _PER_TENSOR and _reads_any_layout(tensor._scale_inv.device)
    if straight is None or (family and turned and not any_layout):
        values = plain(transposed.view(len(transposed), -1)).mT
    else:
        values = plain(straight)
    values = values.mT if turned else values
    if not family:
        return Operand(values)
    values = values.view(_FP8_TYPES[tensor._fp8_dtype.name])
    if family is _PER_TENSOR:
        return Operand(values, tensor._scale_inv.view(1, 1), Scaling.TENSOR)
    # Some releases have a second arrangement, for all-gathers.
    if int(getattr(tensor, "_data_format", 0)) != 0:
        raise UnsupportedError(_UNKNOWN)
    scales = plain(tensor._columnwise_scale_inv if turned else tensor._rowwise_scale_inv)
    if tensor._is_2D_scaled:
        return Operand(values, scales, Scaling.BLOCK_128X128)
    return Operand(values, scales.mT, Scaling.BLOCK_1X128)


def from_operand(given: Operand, tex: Any) -> tuple[Any, bool]:
    """A tensor for the kernels, and whether it is turned."""
    values = given.values[0]
    turned = not values.is_contiguous()
    values = values.mT if turned else values
    if given.scaling == Scaling.NONE:
        return values, turned
    data, scales = values.view(torch.uint8), given.scales[0]
    dtype = getattr(tex.DType, _FP8_NAMES[values.dtype])
    if given.scaling == Scaling.TENSOR:
        return _classes[_PER_TENSOR](data=data, fp8_scale_inv=scales[0], fp8_dtype=dtype), turned
    square = given.scaling == Scaling.BLOCK_128X128
    tensor = _classes[_PER_BLOCK](
        rowwise_data=data,
        rowwise_scale_inv=scales if square else scales.mT,
        columnwise_data=None,
        columnwise_scale_inv=None,
        fp8_dtype=dtype,
        quantizer=None,
        is_2D_scaled=square,
    )
    return tensor, turned
