"""CPU kernels that behave as the GPU's do for FP8, grouped and mixed-type matmuls.

They keep the operators' real schemas, never call `mm`'s hook, leave padding full of NaN, and find
scales by their address, as cuBLAS does.
"""

import itertools
import math
import warnings

import torch

from aegis_sdc.pytorch.sensors.products import aten

#: Names of bugs that the kernels have just now.
bugs = set()
_libraries = []


def hopper_fp8(a, b):
    """Adds 32 products at a time to one accumulator, and cuts each to 13 bits of the largest."""

    def cut(values, largest):
        unit = torch.exp2(torch.frexp(largest).exponent - 14.0)
        return (values / unit).trunc_() * unit

    total = torch.zeros(len(a), b.shape[1], 1)
    for left, right in zip(a.float().split(32, 1), b.float().mT.split(32, 1), strict=True):
        terms = torch.cat((left[:, None] * right, total), -1)
        total = cut(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
        total = cut(total, total)
    return total[..., 0]


def spread(scales, recipe, lines, depth):
    """A scale for each element of an operand."""
    blocks = -(-depth // 128)
    line, k = torch.arange(lines)[:, None], torch.arange(depth) // 128
    padded = -(-blocks // 4) * 4
    index = {0: 0 * line, 1: line, 4: k * lines + line, 5: line // 128 * padded + k}[recipe]
    return scales.as_strided((int(index.max()) + 1,), (1,))[index]


def _scaled(a, b, of_a, recipe_a, of_b, recipe_b, bias, dtype, fast):
    left, right = spread(of_a, recipe_a, *a.shape), spread(of_b, recipe_b, *b.mT.shape).mT
    if "scales reversed" in bugs:
        left = left.flip(0)
    if fast and recipe_a < 4:
        product = hopper_fp8(a, b) * (left * right)
    else:
        product = (a.float() * left) @ (b.float() * right)
    return (product if bias is None else product + bias).to(dtype or a.dtype)


def _recipe(scales, lines):
    if scales.numel() == 1:
        return 0
    return 5 if len(scales) < lines else 1 if scales.shape[1] == 1 else 4


def _scaled_mm(a, b, of_a, of_b, bias=None, scale_result=None, dtype=None, fast=False):
    recipes = _recipe(of_a, len(a)), _recipe(of_b.t(), b.shape[1])
    return _scaled(a, b, of_a, recipes[0], of_b, recipes[1], bias, dtype, fast)


def _scaled_mm_v2(a, b, of_a, recipe_a, _a, of_b, recipe_b, _b, bias, dtype, dims=(), fast=False):
    return _scaled(a, b, of_a[0], recipe_a[0], of_b[0], recipe_b[0], bias, dtype, fast)


def _scaled_grouped_mm(a, b, of_a, of_b, ends=None, *_, dtype=torch.bfloat16):
    m, n, groups = a.shape[-2], b.shape[-1], len(a if ends is None else ends)
    left, right = of_a.view(-1, m, 1).expand(groups, m, 1), of_b.view(-1, 1, n).expand(groups, 1, n)
    out = torch.full((groups, m, n) if a.dim() == b.dim() else (m, n), math.nan)
    bounds = [0] * (groups + 1) if ends is None else [0, *ends.tolist()]
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        x, y = (t.float() if t.dim() == 2 else t[group].float() for t in (a, b))
        part, scale = slice(start, end), left[group] * right[group]
        if a.dim() == b.dim() == 3:
            out[group] = x @ y * scale
        elif a.dim() == b.dim():
            if end == start and "empty groups stale" in bugs:
                out[group] = out[group - 1]
            elif end > start or "empty groups unwritten" not in bugs:
                out[group] = x[:, part] @ y[part] * scale
        elif a.dim() == 2:
            out[part] = x[part] @ y * scale[part]
        else:
            out[:, part] = x @ y[:, part] * scale[:, part]
    return out.to(dtype)


def _scaled_grouped_mm_v2(a, b, of_a, _r, _s, of_b, _q, _t, ends=None, *_):
    return _scaled_grouped_mm(a, b, of_a[0], of_b[0], ends)


def _grouped_mm(a, b, ends=None, *_):
    ones = torch.ones(a.shape[-2]), torch.ones(b.shape[-1])
    return _scaled_grouped_mm(a, b, *ones, ends, dtype=a.dtype)


def _mm(a, b, dtype):
    return (a.float() @ b.float()).to(dtype)


def _addmm(addend, a, b, dtype, beta=1, alpha=1):
    return (alpha * (a.float() @ b.float()) + beta * addend.float()).to(dtype)


def install():
    """Call it before the first guard, which hooks the kernels that it finds."""
    aten.loops_over_groups = aten.multiplies_in_fp32 = lambda *_: False
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    functions = _grouped_mm, _scaled_mm, _scaled_mm_v2, _scaled_grouped_mm, _scaled_grouped_mm_v2
    kernels = {function.__name__: function for function in functions}
    kernels |= {"mm.dtype": _mm, "bmm.dtype": _mm, "addmm.dtype": _addmm, "baddbmm.dtype": _addmm}
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU", allow_override=True)
        into = name + ("_out" if "." in name else ".out")
        if torch._C._dispatch_has_kernel(f"aten::{into}"):

            def write(*args, out, kernel=kernel, **kwargs):
                return out.copy_(kernel(*args, **kwargs))

            library.impl(into, write, "CPU", allow_override=True)
