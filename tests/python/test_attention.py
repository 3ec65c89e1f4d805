"""The attention sensor on the kernels that `scaled_dot_product_attention` picks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import llama, same_bits, same_state, train, verdicts, watching

ALL = "dV+dK+dQ+O"
RESULTS = ["O", "dQ", "dK", "dV"]
TYPES = [torch.bfloat16, torch.float16, torch.float32]
cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def operands(device="cpu", dtype=torch.bfloat16, queries=96, keys=96, kv_heads=4, width=32):
    shapes = (queries, 4), (keys, kv_heads), (keys, kv_heads), (queries, 4)
    return [torch.randn(2, *s, width, device=device).to(dtype).transpose(1, 2) for s in shapes]


def attend(q, k, v, grad, **options):
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape != k.shape, **options)
    return out, *torch.autograd.grad(out, (q, k, v), grad)


def coverage(guard):
    return guard.report()["coverage"]["attention"]


def left_padding(device, dtype=None, fill=None):
    allowed = torch.ones(2, 1, 96, 96, dtype=torch.bool, device=device).tril()
    allowed[1, :, :, :20] = False
    if fill is None:
        return allowed
    return torch.zeros(allowed.shape, dtype=dtype, device=device).masked_fill(~allowed, fill)


def healthy_cases(device, dtype):
    q, k, v, grad = usual = operands(device, dtype)
    causal = {"is_causal": True}
    distance = torch.arange(96, device=device) - torch.arange(96, device=device)[:, None]
    return {
        "full": (usual, {}),
        "causal": (usual, causal),
        "grouped": (operands(device, dtype, kv_heads=1), causal),
        "more keys": (operands(device, dtype, queries=33, keys=600), causal),
        "more queries": (operands(device, dtype, queries=200, keys=17), causal),
        "window": (usual, {"attn_mask": (distance <= 0) & (distance > -16)}),
        "bias": (usual, {"attn_mask": 3 * torch.randn(4, 96, 96, device=device).to(dtype)[None]}),
        "key padding": (usual, {"attn_mask": left_padding(device)[:, :, -1:]}),
        "masked rows": (usual, {"attn_mask": left_padding(device)}),
        "-inf": (usual, {"attn_mask": left_padding(device, dtype, -math.inf)}),
        "-1e4": (usual, {"attn_mask": left_padding(device, dtype, -1e4)}),
        "min": (usual, {"attn_mask": left_padding(device, dtype, torch.finfo(dtype).min)}),
        "peaked": ((4 * q, 4 * k, v, grad), causal),
        "keys with a mean": ((q, k + 20, v, grad), causal),
        "values with a mean": ((q + 3, k, v + 20, grad + 1), causal),
        "uniform": ((0 * q, k, v, torch.ones_like(grad)), {}),
        "zero gradient": ((q, k, v, 0 * grad), causal),
        "outlier channel": ((q, k, v * (1 + 500 * (torch.arange(32) == 3)).to(v), grad), causal),
        "tiny": ((q, k, v, grad * (4 * torch.finfo(dtype).tiny)), causal),
        "huge": ((q, k, v, grad * (torch.finfo(dtype).max / 8)), causal),
        "NaN gradient": ((q, k, v, grad / (grad > -3)), causal),
        "NaN input": ((q / (q > -3), k, v, grad), causal),
    }


@pytest.mark.parametrize("dtype", TYPES)
def test_healthy_attention_is_quiet_and_unchanged(out, device, dtype):
    for name, (tensors, options) in healthy_cases(device, dtype).items():
        plain = attend(*tensors, **options)
        with watching(out / name) as guard:
            checked = attend(*tensors, **options)
        assert guard.findings == [], name
        # A GPU adds up dQ with atomics.
        exact = range(4) if device == "cpu" else (0, 2, 3)
        assert all(same_bits(plain[i], checked[i]) for i in exact), name
        if device == "cpu":
            assert coverage(guard)["routes"] == {ALL: 1}, name
            assert guard.report()["dismissed"] == 0 or name == "huge", name


@pytest.mark.parametrize("dtype", TYPES)
def test_the_reference_blames_the_one_wrong_element_and_no_other(out, dtype):
    """A fault forces a healthy group through the reference, and its replay too."""
    for name, (tensors, options) in healthy_cases("cpu", dtype).items():
        if name in ("huge", "NaN gradient", "NaN input", "min"):
            continue
        with watching(out / name, inject="site=attention:dV,step=0,value=nan") as guard:
            attend(*tensors, **options)
        found = [(finding["verdict"], finding["wrong_elements"]) for finding in guard.findings]
        assert found == [("corruption", 1)], name


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("fault", ["add:100", "nan", "inf", "bit:30", "zero,shape=block"])
def test_a_fault_is_corruption_in_the_result_that_it_hit(out, device, result, fault):
    tensors = operands(device, kv_heads=2)
    limit = ",range=0:1" if fault == "bit:30" else ""
    with watching(out, inject=f"site=attention:{result},step=1,value={fault}{limit}") as guard:
        for _ in range(3):
            attend(*tensors, is_causal=True)
            guard.step()
    assert verdicts(guard) == [("corruption", 1)]
    (finding,) = guard.findings
    assert (finding["sensor"], finding["wrong_results"]) == ("attention", [result])
    assert (out / finding["evidence"] / "tensors.safetensors").exists()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_stays_sensitive_at_the_ends_of_the_range(out, device, scale):
    q, k, v, grad = operands(device)
    with watching(out, inject="site=attention:dK,step=0,value=add:30") as guard:
        attend(q, k, v, grad * scale, is_causal=True)
    assert verdicts(guard) == [("corruption", 0)]


@pytest.mark.parametrize("result", RESULTS)
def test_a_fault_that_repeats_is_reproducible(out, device, result):
    with watching(out, inject=f"site=attention:{result},always,value=add:100") as guard:
        attend(*operands(device), is_causal=True)
    assert verdicts(guard) == [("reproducible", 0)]


def test_dropout_is_quiet_and_keeps_its_random_state(out, device):
    def run():
        torch.manual_seed(1)
        return attend(*operands(device), dropout_p=0.1)[0], torch.rand(4, device=device)

    plain = run()
    with watching(out) as guard:
        assert same_state(plain, run())
    assert guard.findings == []


def test_one_ring_step_is_held_only_to_the_identity_that_holds(out):
    q, k, v, grad = operands()
    with watching(out) as guard:
        whole, lse = cpu_forward(q, k, v)
        cpu_backward(grad, q, k[:, :, :48], v[:, :, :48], whole, lse, 0.0, False)
    assert (guard.findings, coverage(guard)["routes"]) == ([], {"dQ": 1})


@pytest.mark.parametrize("hidden", [False, True])
def test_a_sink_folded_into_the_statistics_is_quiet(out, hidden):
    q, k, v, grad = operands()
    with watching(out) as guard:
        for _ in range(2):
            result, lse = cpu_forward(q, k, v, 0.0, True)
            with_sink = torch.logaddexp(lse, torch.tensor(2.0))
            # `data` changes a tensor behind its version counter, as a custom kernel does.
            (result.data if hidden else result).mul_((lse - with_sink).exp()[..., None])
            (lse.data if hidden else lse).copy_(with_sink)
            cpu_backward(grad, q, k, v, result, lse, 0.0, True)
            assert guard.verify() == []
    assert coverage(guard)["routes"] == ({ALL: 1, "dQ": 1} if hidden else {"dQ": 2})


def test_a_changed_log_sum_exp_is_corruption(out):
    q, k, v, grad = operands()
    with watching(out) as guard:
        result, lse = cpu_forward(q, k, v, 0.0, True)
        lse.data[1, 2, 40] -= 4
        cpu_backward(grad, q, k, v, result, lse, 0.0, True)
    assert verdicts(guard) == [("corruption", 0)]


@pytest.mark.parametrize(("value", "expected"), [(1.0, [("corruption", 0)]), (1e30, [])])
def test_a_huge_output_with_no_gradient_needs_a_huge_value(out, value, expected):
    q, k, v, grad = operands()
    v[1, :, 0, 5] = value
    grad[1, ..., 5] = 0
    with watching(out) as guard:
        result, lse = cpu_forward(q, k, v, 0.0, True)
        if expected:
            result.data[1, 2, 40, 5] = 1e37
        cpu_backward(grad, q, k, v, result, lse, 0.0, True)
    assert (verdicts(guard), guard.report()["dismissed"]) == (expected, 0)


@pytest.mark.parametrize(("size", "expected"), [(1e6, [("suspect", 0)]), (1, [])])
def test_lost_evidence_is_suspect_only_far_beyond_round_off(out, size, expected):
    q, grad = torch.randn(2, 1, 1, 8, 256)
    k, v = torch.randn(2, 1, 1, 48_000, 256)
    with watching(out, inject=f"site=attention:dV,step=0,value=add:{size}") as guard:
        attend(q, k, v, grad)
    assert verdicts(guard) == expected
    assert guard.report()["unsettled"] == 1 - len(expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_pass_is_paired_with_its_backward_pass(out, reentrant):
    q, k, v, grad = (tensor.requires_grad_() for tensor in operands())
    with watching(out) as guard:
        checkpoint(F.scaled_dot_product_attention, q, k, v, use_reentrant=reentrant).backward(grad)
    assert (guard.findings, coverage(guard)["routes"]) == ([], {ALL: 1})


def test_a_compiled_backward_pass_gets_every_identity(out):
    q, k, v, grad = (tensor.requires_grad_() for tensor in operands())
    compiled = torch.compile(
        lambda *qkv: 2 * F.scaled_dot_product_attention(*qkv), backend="aot_eager"
    )
    with watching(out) as guard:
        compiled(q, k, v).backward(grad)
    assert (guard.findings, coverage(guard)["routes"]) == ([], {ALL: 1})


def test_a_fault_among_masked_rows_is_found(out):
    q, k, v, grad = (tensor[1:] for tensor in operands())
    grad[:, :, :20] = 0
    for fill in (-math.inf, torch.finfo(q.dtype).min):
        for value in ("nan", "add:30"):
            with watching(out, inject=f"site=attention:dK,step=0,value={value}") as guard:
                attend(q, k, v, grad, attn_mask=left_padding("cpu", q.dtype, fill)[1:])
            assert verdicts(guard) == [("corruption", 0)], (fill, value)


def test_what_cannot_be_checked_is_counted(out):
    with watching(out) as guard:
        attend(*operands(width=320))
    assert coverage(guard)["unchecked"] == {"heads wider than 256": 1}


def test_a_llama_trains_to_the_same_bits(out):
    plain = train(llama("cpu"), 3, batch=2, tokens=128)
    with watching(out) as guard:
        assert same_state(plain, train(llama("cpu"), 3, batch=2, tokens=128))
    assert (guard.findings, coverage(guard)["routes"]) == ([], {ALL: 6})


@pytest.mark.parametrize("result", RESULTS)
def test_a_fault_in_a_llama_is_found_at_its_step_and_layer(out, device, result):
    with watching(out, inject=f"site=attention:{result},step=1,value=add:30") as guard:
        train(llama(device), 2, batch=2, tokens=128)
    assert verdicts(guard) == [("corruption", 1)]
    assert guard.findings[0]["layer"].endswith("self_attn")


def test_a_saved_tensor_that_is_rebuilt_at_the_same_address_is_not_the_forward_passes_own(out):
    q, _, v, grad = operands(dtype=torch.float32)
    pool = bytearray(torch.randn(q.shape).numpy().tobytes())

    def from_pool():
        return torch.frombuffer(pool, dtype=torch.float32).view(q.shape)

    with watching(out) as guard:
        result, statistics = cpu_forward(q, from_pool(), v)
        k = from_pool()
        k.copy_(k.bfloat16())
        cpu_backward(grad, q, k, v, result, statistics, 0.0, False)
    assert (verdicts(guard), coverage(guard)["routes"]) == ([], {"dQ": 1})
