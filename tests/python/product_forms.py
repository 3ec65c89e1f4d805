"""One call of each form of PyTorch's FP8, grouped and mixed-type matmuls.

Every tensor is made on the device, so that a CUDA graph can capture the whole call.
"""

import functools
import itertools

import torch

from product_support import E4M3, E5M2, fp8_operands, grouped_operands, random_scales, written

aten = torch.ops.aten
BF16, FP32 = torch.bfloat16, torch.float32
SPLITS = ("rows", "columns", "depth", "batch")
MIXED = ("mm", "bmm", "addmm", "baddbmm")
SCALED = {1: "aten::_scaled_mm", 2: "aten::_scaled_mm_v2"}
#: By the values of `torch.nn.functional.ScalingType`.
RECIPES = {"tensor": [0, 0], "row": [1, 1], "1x128": [4, 4], "right": [4, 5], "left": [5, 4]}


def grouped(device, form):
    return written(aten._grouped_mm(*grouped_operands(form, BF16, device)), form)


def scaled_grouped(device, form, version):
    # Hopper's FP8 kernel takes no group without depth.
    options = {"ends": (144, 160, 304)} if form == "depth" else {}
    a, b, ends = grouped_operands(form, E4M3, device, **options)
    of_a, of_b = (
        random_scales(*x.shape[:2], device=device)
        if x.dim() == 3
        else random_scales(len(x) * (len(ends) if form == "depth" else 1), device=device)
        for x in (a, b.mT)
    )
    if version == 1:
        return written(aten._scaled_grouped_mm(a, b, of_a, of_b, ends, None, None, BF16), form)
    given = [of_a], [1], [0], [of_b], [1], [0]
    return written(aten._scaled_grouped_mm_v2(a, b, *given, ends, None, BF16), form)


def scaled(device, version, recipes, k=512, dtype=BF16, bias=False, fast=False):
    sides = (256, 384) if 5 in recipes else (160, 144)
    a, b = fp8_operands(*sides, k, device, left=E5M2 if bias else E4M3)
    blocks = k // 128

    def scales(recipe, lines):
        """As (lines, depth)."""
        if recipe == 5:
            return random_scales(lines // 128, -(-blocks // 4) * 4, device=device)
        if recipe == 4:
            return random_scales(blocks, lines, device=device).mT
        return random_scales(lines if recipe else 1, 1, device=device)

    of_a, of_b = scales(recipes[0], len(a)), scales(recipes[1], b.shape[1])
    added = torch.randn(b.shape[1], dtype=dtype, device=device) if bias else None
    if version == 1:
        return aten._scaled_mm(a, b, of_a, of_b.mT, added, None, dtype, fast)
    of_a, of_b = of_a.mT if recipes[0] == 5 else of_a, of_b if recipes[1] == 4 else of_b.mT
    return aten._scaled_mm_v2(
        a, b, [of_a], recipes[:1], [0], [of_b], recipes[1:], [0], added, dtype, [], fast
    )


def mixed(device, name, in_place=False):
    batch = (3,) if name.startswith("b") else ()
    a, b = (torch.randn(*batch, *s, dtype=BF16, device=device) for s in ((130, 72), (72, 50)))
    operator, addend = getattr(aten, name), torch.randn(*batch, 130, 50, device=device)
    if "add" not in name:
        return operator.dtype(a, b, FP32)
    if in_place:
        return operator.dtype_out(addend, a, b, FP32, beta=0.5, alpha=3, out=addend)
    return operator.dtype(addend, a, b, FP32, beta=0.5, alpha=3)


def case(op, function, *args, **kwargs):
    return op, functools.partial(function, *args, **kwargs)


def on(device):
    """Each form's name in findings, and a call of it."""
    return {
        **{f"grouped {form}": case("aten::_grouped_mm", grouped, device, form) for form in SPLITS},
        **{
            f"scaled grouped {form} v{v}": case(
                f"aten::_scaled_grouped_mm{end}", scaled_grouped, device, form, v
            )
            for form, (v, end) in itertools.product(SPLITS, ((1, ""), (2, "_v2")))
        },
        **{
            f"{name} scales v{v}": case(SCALED[v], scaled, device, v, recipes, bias=name == "row")
            for (name, recipes), v in itertools.product(RECIPES.items(), SCALED)
        },
        **{
            f"fast {name} scales v{v}": case(SCALED[v], scaled, device, v, RECIPES[name], fast=True)
            for name, v in itertools.product(("tensor", "row"), SCALED)
        },
        "padded block scales": case(SCALED[2], scaled, device, 2, [4, 5], k=384),
        "fp16 output": case(SCALED[1], scaled, device, 1, [0, 0], dtype=torch.float16, bias=True),
        "fp32 output": case(SCALED[1], scaled, device, 1, [0, 0], dtype=FP32),
        **{
            n: case(f"aten::{n}.dtype", mixed, device, n) for n in ("mm", "bmm", "addmm", "baddbmm")
        },
        "addmm in place": case("aten::addmm.dtype", mixed, device, "addmm", in_place=True),
    }
