"""FP8 and grouped matmuls on PyTorch's own kernels."""

import itertools
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import product_training
from aegis_sdc.pytorch.sensors.products import aten
from product_support import (
    E4M3,
    E5M2,
    assert_caught,
    assert_quiet,
    fp8_operands,
    grouped_operands,
    observe,
    random_scales,
    written,
)
from support import mixtral, same_state, sees_accumulators, train, verdicts, watching

FORMS = ("rows", "columns", "depth", "batch")


@pytest.fixture
def as_one_kernel(monkeypatch, device):
    """Checks each call as a whole, also where PyTorch makes plain matmuls of it."""
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no FP8 or grouped kernels")
    monkeypatch.setattr(aten, "loops_over_groups", lambda _: False)
    monkeypatch.setattr(aten, "multiplies_in_fp32", lambda *_: False)


def grouped(form, device, dtype=torch.bfloat16):
    return lambda: written(torch._grouped_mm(*grouped_operands(form, dtype, device)), form)


def scaled(device, by_rows=False, dtype=torch.bfloat16, factor=1.0):
    def call():
        a, b = fp8_operands(device=device)
        shapes = ((len(a), 1), (1, b.shape[1])) if by_rows else ((), ())
        scales = (factor * random_scales(*shape, 1, device=device)[..., 0] for shape in shapes)
        bias = None if dtype == torch.float32 else torch.randn(b.shape[1]).to(device, dtype)
        return torch._scaled_mm(a, b, *(x.contiguous() for x in scales), bias, out_dtype=dtype)

    return call


@pytest.mark.usefixtures("as_one_kernel")
@pytest.mark.parametrize("form", FORMS)
def test_ragged_groups_are_quiet_and_a_fault_is_confirmed(device, out, form):
    assert_quiet(observe(out / "quiet", grouped(form, device)))
    seen = observe(out, grouped(form, device), "site=matmul,step=0,value=add:8")
    assert_caught(seen, "aten::_grouped_mm")
    assert seen["findings"][0]["product"]["split"] == form.replace("batch", "none")


@pytest.mark.parametrize("form", FORMS)
def test_the_cpus_loop_over_groups_shows_its_accumulators(out, form):
    if not sees_accumulators("cpu"):
        pytest.skip("this CPU has no route with fp32 output")
    seen = observe(out, grouped(form, "cpu"), "site=matmul,step=0,value=add:0.01")
    assert verdicts_of(seen) == ["corruption"]
    assert ("empty groups" in seen["coverage"]["routes"]) == (form == "depth")
    quiet = observe(out / "quiet", grouped(form, "cpu"))
    assert_quiet(quiet, checked={"batch": 1, "depth": 4}.get(form, 3))


def verdicts_of(seen):
    return [finding["verdict"] for finding in seen["findings"]]


@pytest.mark.parametrize("ends", [(200, 40, 296), (-8, 136, 900), (0, 0, 0)])
def test_offsets_out_of_order_or_range_raise_nothing(out, ends):
    a, b = torch.randn(296, 32), torch.randn(3, 32, 48)
    with watching(out) as guard:
        torch._grouped_mm(a, b, torch.tensor(ends, dtype=torch.int32))
    assert guard.findings == []


@pytest.mark.usefixtures("as_one_kernel")
@pytest.mark.parametrize("by_rows", [False, True])
def test_fp8_is_quiet_and_a_fault_is_confirmed(device, out, by_rows):
    assert_quiet(observe(out / "quiet", scaled(device, by_rows)))
    seen = observe(out, scaled(device, by_rows), "site=matmul,step=0,value=add:12")
    assert_caught(seen, "aten::_scaled_mm")
    assert seen["findings"][0]["product"]["dtypes"] == [*["float8_e4m3fn"] * 2, "bfloat16"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_on_the_cpu_shows_a_small_fault(out, dtype):
    if dtype != torch.float32 and not aten.multiplies_in_fp32(torch.empty(0), dtype):
        pytest.skip("this CPU has an FP8 kernel, which shows only its rounded output")
    seen = observe(out, scaled("cpu", dtype=dtype), "site=matmul,step=0,value=add:0.004")
    assert verdicts_of(seen) == ["corruption"]


@pytest.mark.usefixtures("as_one_kernel")
@pytest.mark.parametrize("factor", [0, 1e-30, 1e-18, 1e17, 1e30])
def test_extreme_scales_raise_nothing(device, out, factor):
    seen = observe(out, scaled(device, factor=factor))
    assert (seen["same"], seen["findings"]) == (True, [])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value_is_read_as_pytorch_reads_it(out, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    finite = values.float().isfinite()
    one, ones = torch.ones(()), torch.ones(16, 1).to(E4M3).mT
    with watching(out) as guard:
        for value in values:
            torch._scaled_mm(value.view(1, 1), ones, one, one, out_dtype=torch.float32)
    report = guard.report()
    assert (guard.findings, report["dismissed"], report["unsettled"]) == ([], 0, 0)
    assert report["coverage"]["matmul"]["non_finite_blocks"] == 256 - finite.sum()


@pytest.mark.usefixtures("as_one_kernel")
def test_a_bundle_of_fp8_replays_as_a_plain_matmul(device, out, command):
    (finding,) = observe(out, scaled(device, True), "site=matmul,step=0,value=add:12")["findings"]
    result = command("replay", out / finding["evidence"], "--json", "--runs", 3, "--device", device)
    assert result.returncode == 0, result.stdout + result.stderr
    saved = json.loads(result.stdout)["saved"]
    assert (saved["wrong_elements"], saved["beyond_round_off"]) == (1, 1)
    assert saved["elements"][0]["row"] == finding["elements"][0]["row"]


@pytest.mark.usefixtures("as_one_kernel")
@pytest.mark.parametrize("part", ["forward", "dgrad", "wgrad"])
def test_fp8_and_experts_train_unchanged_and_a_fault_has_its_step(device, out, part):
    expected = product_training.train(device)
    with watching(out / "quiet") as guard:
        assert same_state(expected, product_training.train(device))
    assert guard.report()["coverage"]["matmul"]["checked"] == 5 * product_training.STEPS
    assert verdicts(guard) == []
    with watching(out, inject=f"site=matmul:{part},step=5,value=add:100") as guard:
        product_training.train(device)
    assert verdicts(guard) == [("corruption", 5)]


def mixture_of_experts(device, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": 24}
    return mixtral(device, dtype, experts_implementation="grouped_mm", **sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_trains_unchanged(device, out, dtype):
    def run():
        return train(mixture_of_experts(device, dtype), 3, autocast=None, batch=2, tokens=16)

    plain = run()
    with watching(out) as guard:
        assert same_state(plain, run())
    assert guard.findings == []
    coverage = guard.report()["coverage"]["matmul"]
    assert coverage["work_checked"] == coverage["work_seen"]
    assert set(coverage["unchecked"]) <= {"nothing to multiply"}


def test_unwritten_padding_in_a_checkpoint_is_no_fault(device, out):
    x = torch.randn(64, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    experts = torch.randn(2, 32, 32, device=device, dtype=torch.bfloat16)
    ends = torch.tensor([8, 24], dtype=torch.int32, device=device)

    def segment(x):
        # What the allocator hands out next differs from pass to pass.
        [torch.full_like(x, next(numbers)) for _ in range(16)].clear()
        return torch._grouped_mm(x, experts, ends).sin()[:24]

    numbers = itertools.count()
    with watching(out) as guard:
        for _ in range(3):
            checkpoint(segment, x, use_reentrant=False).sum().backward()
            guard.step()
    assert guard.report()["coverage"]["recompute"]["checked"] > 0
    for finding in guard.findings:
        assert (finding["verdict"], "aten::_grouped_mm" in finding["cause"]) == (
            "unrepeatable",
            True,
        )


def test_a_fault_in_an_expert_names_its_layer_and_step(device, out):
    experts = mixture_of_experts(device, torch.float32).model.layers[0].mlp
    model = torch.nn.Sequential(experts)
    experts.gate.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watching(out, inject="site=matmul:wgrad,step=2,value=add:8") as guard:
        for _ in range(4):
            model(torch.randn(2, 16, 64, device=device)).square().sum().backward()
            optimizer.step()
    assert verdicts(guard) == [("corruption", 2)]
    assert guard.findings[0]["layer"] == "0.experts"
