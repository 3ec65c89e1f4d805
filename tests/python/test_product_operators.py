"""GPU operators and Transformer Engine, on stand-ins. A process of its own has those as kernels."""

import importlib
import json
import pathlib
import subprocess
import sys

import pytest
import torch

import engine_stand_ins as engine
import product_forms as forms
import product_stand_ins
from product_forms import case
from product_support import (
    E4M3,
    assert_caught,
    assert_quiet,
    grouped_operands,
    observe,
    random_scales,
)

aten = torch.ops.aten
BF16 = torch.bfloat16
ONCE = "site=matmul,step=0,value=add:100"
GEMM, GROUPED_GEMM = (
    f"transformer_engine::{n}" for n in ("generic_gemm", "te_general_grouped_gemm")
)


def engine_module(name):
    return importlib.import_module(f"transformer_engine.pytorch.{name}")


def quantized(kind, rows, columns):
    values = torch.randn(rows, columns)
    if kind in ("bf16", "mxfp8"):
        return values.to(BF16) if kind == "bf16" else engine.MXFP8TensorStorage(values)
    data, dtype = values.to(E4M3).view(torch.uint8), engine.DType.kFloat8E4M3
    if kind == "tensor":
        return engine.Float8TensorStorage(
            data=data, data_transpose=data.mT.contiguous(), fp8_scale_inv=random_scales(1),
            fp8_dtype=dtype,
        )  # fmt: skip
    copies = []
    for copy in (data, data.mT.contiguous()):
        lines, blocks = len(copy), -(-copy.shape[1] // 128)
        shape = (-(-lines // 128), 4) if kind == "128x128" else (blocks, lines)
        copies += copy, random_scales(*shape)
    return engine.Float8BlockwiseQTensorStorage(*copies, dtype, None, kind == "128x128")


def engine_gemm(layout, kinds=("bf16", "bf16"), gelu=False, **options):
    """Forward with a bias, dgrad, and wgrad into an fp32 gradient."""
    m, n, k = 160, 144, 256
    transa, transb = (letter == "T" for letter in layout)
    a = quantized(kinds[0], *((n, k) if transa else (k, n)))
    b = quantized(kinds[1], *((k, m) if transb else (m, k)))
    b = b.view(8, 20, k) if layout == "TN" and kinds[1] == "bf16" else b
    out, bias = torch.randn(m, n) if transb else None, torch.randn(n).to(BF16)
    epilogue = bias, None, gelu, None, layout != "TN"
    return engine_module("cpp_extensions.gemm").tex.generic_gemm(
        a, transa, b, transb, out, None, None, *epilogue, None, 64, transb, True, **options
    )[0]


def engine_grouped(layout):
    splits, n, k, wgrad = [40, 0, 136], 48, 32, layout == "NT"
    a = [quantized("bf16", *((m, n) if wgrad else (n, k))) for m in splits]
    b = [quantized("bf16", m, k) for m in splits]
    outs = list(torch.randn(3, k, n)) if wgrad else [torch.empty(sum(splits), n, dtype=BF16)]
    biases, nothing = list(torch.randn(3, n).to(BF16)), [torch.empty(0)] * 3
    engine_module("cpp_extensions.gemm").tex.te_general_grouped_gemm(
        a, not wgrad, b, wgrad, outs, None, splits, biases, None, not wgrad, nothing, wgrad,
        [None] * 4, 64, wgrad, True, 132,
    )  # fmt: skip
    return torch.stack(outs)


def engine_attention(form, mask, padded=False, keys=48, **options):
    module = engine_module("cpp_extensions.fused_attn")
    lead = {"sbhd": (48, 2), "bshd": (2, 48), "thd": (96,)}[form]
    q, grad = torch.randn(2, *lead, 4, 16).to(BF16)
    k, v = torch.randn(2, *lead, 2, 16).to(BF16)
    k, v = (k, v) if keys == 48 else (k[:, :keys], v[:, :keys])
    starts = torch.tensor([0, 40 if form == "thd" else 48, 96], dtype=torch.int32)
    layout = f"{form}_{form}_{form}"
    options |= {"qkv_layout": layout, "o_format": form, "attn_mask_type": mask}
    options["cu_seqlens_q_padded"] = starts.clone() if padded else None
    given = 48, 48, starts, starts, q, k, v
    out, saved = module.fused_attn_fwd(True, *given, BF16, 1, **options)
    options |= {"do_format": form, "dqkv_layout": layout}
    return module.fused_attn_bwd(*given, out, grad, BF16, saved, 1, **options)[0]


def engine_checkpoint():
    x, layer = torch.randn(8, 16, requires_grad=True), torch.nn.Linear(16, 16)
    function = engine_module("distributed")._CheckpointFunction
    function.apply(layer, False, None, None, None, {}, x).sum().backward()
    return x.grad


def in_release(version, call):
    package = importlib.import_module("transformer_engine")
    known, package.__version__ = package.__version__, version
    try:
        return call()
    finally:
        package.__version__ = known


def fast_fp8(draw, k):
    a, b = (draw(64, k).to(E4M3) for _ in range(2))
    return aten._scaled_mm(a, b.mT, torch.ones(()), torch.ones(()), None, None, BF16, True)


#: Each form's name in findings, and a call of it.
CHECKED = {
    **forms.on("cpu"),
    **{
        f"engine {layout} {kinds[0]}": case(GEMM, engine_gemm, layout, kinds)
        for layout in ("TN", "NN", "NT")
        for kinds in (("bf16",) * 2, ("tensor",) * 2, ("128x128", "1x128"))
    },
    "engine scalars": case(GEMM, engine_gemm, "NT", alpha=0.3, beta=1.5),
    **{f"engine grouped {x}": case(GROUPED_GEMM, engine_grouped, x) for x in ("TN", "NT")},
}
ATTENTION = {
    "sbhd": lambda: engine_attention("sbhd", "causal", window_size=(-1, 0)),
    "bshd": lambda: engine_attention("bshd", "no_mask"),
    "window": lambda: engine_attention("bshd", "causal", window_size=(20, 0)),
    "thd": lambda: engine_attention("thd", "padding_causal", window_size=(-1, 0)),
}
#: A part of the reason, the sensor that counts it, and the call.
COUNTED = {
    "GELU epilogue": ("matmul", lambda: engine_gemm("TN", gelu=True)),
    "overlap": ("matmul", lambda: engine_gemm("TN", comm_overlap=object())),
    "tensors of this format": ("matmul", lambda: engine_gemm("TN", ("mxfp8", "mxfp8"))),
    "unsupported form": ("matmul", lambda: engine_gemm("TN", a_later_option=True)),
    "Engine's version": ("matmul", lambda: in_release("3.0", lambda: engine_gemm("TN"))),
    "version": ("attention", lambda: in_release("3.0", ATTENTION["bshd"])),
    "padding mask": ("attention", lambda: engine_attention("bshd", "padding")),
    "padding between": ("attention", lambda: engine_attention("thd", "padding", padded=True)),
    "last key": ("attention", lambda: engine_attention("bshd", "causal_bottom_right", keys=32)),
    "softmax_type": ("attention", lambda: engine_attention("bshd", "causal", softmax_type="off")),
    "type or form": ("matmul", lambda: forms.scaled("cpu", 1, [0, 0], dtype=E4M3)),
}


def observe_all(folder):
    product_stand_ins.install()
    engine.write_package(folder)
    sys.path.insert(0, str(folder))
    seen = {}

    def run(name, call, *args, **kwargs):
        seen[name] = observe(folder / str(len(seen)), call, *args, **kwargs)
        seen[name]["folder"] = str(folder / str(len(seen) - 1))

    # Hooks are installed before the package is imported, as under `aegis-sdc run`.
    run("first", CHECKED["grouped rows"][1])
    for name, (_, call) in CHECKED.items():
        run(name, call)
        run(f"{name} once", call, ONCE)
    for name in ("grouped rows", "grouped depth", "engine NT bf16", "right scales v2"):
        run(f"{name} always", CHECKED[name][1], "site=matmul,always,value=add:100")
    for name, call in ATTENTION.items():
        run(name, call, sensor="attention")
        run(f"{name} once", call, "site=attention:dQ,step=0,value=add:100", "attention")
    for name, (sensor, call) in COUNTED.items():
        run(name, call, sensor=sensor)
    run("checkpoint", engine_checkpoint, sensor="recompute")
    run("small", CHECKED["mm"][1], "site=matmul,step=0,value=add:0.004")
    run("deep", lambda: fast_fp8(torch.randn, 2048))
    run("one sign", lambda: fast_fp8(torch.rand, 2048))
    product_stand_ins.bugs.update(("empty groups unwritten", "scales reversed"))
    run("unwritten", lambda: aten._grouped_mm(*grouped_operands("depth", ends=(0, 144, 304))))
    product_stand_ins.bugs.add("empty groups stale")
    run("stale", lambda: aten._grouped_mm(*grouped_operands("depth", ends=(144, 144, 304))))
    run("misread", lambda: forms.scaled("cpu", 1, [1, 1]))
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    line = [sys.executable, __file__, str(tmp_path_factory.mktemp("products"))]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", CHECKED)
def test_a_form_is_quiet_and_a_fault_in_it_is_confirmed(seen, name):
    assert_quiet(seen[name], checked=2 if name.startswith("engine grouped") else 1)
    assert seen[name]["coverage"]["unchecked"] == {}
    assert_caught(seen[f"{name} once"], CHECKED[name][0])
    assert seen[f"{name} once"]["findings"][0]["wrong_elements"] == 1


@pytest.mark.parametrize(
    "name", ["grouped rows", "grouped depth", "engine NT bf16", "right scales v2"]
)
def test_a_permanent_fault_is_reproducible(seen, name):
    assert_caught(seen[f"{name} always"], CHECKED[name][0], "reproducible")


def test_an_fp32_output_shows_a_small_fault(seen):
    assert_caught(seen["small"], "aten::mm.dtype")


def test_the_gradient_of_an_empty_group_must_be_zero(seen):
    (finding,) = seen["unwritten"]["findings"]
    assert finding["product"]["group"] == 0
    assert finding["verdict"] == "reproducible"


def test_old_values_in_an_empty_group_are_not_blamed_on_the_device(seen):
    assert_caught(seen["stale"], "aten::_grouped_mm", "suspect")
    assert "The group is empty" in seen["stale"]["findings"][0]["cause"]


def test_an_operator_that_reads_its_scales_otherwise_is_only_suspect(seen):
    assert_caught(seen["misread"], "aten::_scaled_mm", "suspect")


def test_the_short_accumulator_of_fp8_is_no_fault(seen):
    assert_quiet(seen["deep"])
    assert seen["one sign"]["findings"] == []


@pytest.mark.parametrize("name", ATTENTION)
def test_the_engines_attention_is_checked(seen, name):
    assert_quiet(seen[name])
    assert seen[name]["coverage"]["routes"] == {"dV+dK+dQ+O": 1}
    assert_caught(seen[f"{name} once"], "transformer_engine::fused_attn_bwd")


@pytest.mark.parametrize("name", COUNTED)
def test_what_is_not_known_is_counted(seen, name):
    assert (seen[name]["same"], seen[name]["findings"]) == (True, [])
    ((reason, count),) = seen[name]["coverage"]["unchecked"].items()
    assert (name in reason, count) == (True, 1), reason


def test_the_engines_checkpoint_is_compared(seen):
    assert_quiet(seen["checkpoint"])


if __name__ == "__main__":
    print(json.dumps(observe_all(pathlib.Path(sys.argv[1]))))
