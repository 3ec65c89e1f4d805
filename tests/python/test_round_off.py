"""What healthy arithmetic does at the ends of its range stays away from the verifier."""

import pytest
import torch

from aegis_sdc._native import round_off
from support import verdicts, watching


def flags(out, a, b):
    with watching(out) as guard:
        for _ in range(8):
            result = a @ b
    report = guard.report()
    assert report["findings"] == []
    return report["dismissed"] + report["unsettled"], result, report["coverage"]["matmul"]


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float16, 1e3), (torch.bfloat16, 1e21), (torch.float32, 1e21)]
)
def test_an_overflow_that_the_operands_explain_is_not_flagged(device, out, dtype, scale):
    a, b = (torch.randn(2, 128, 128, device=device) * scale).to(dtype)
    count, result, coverage = flags(out, a, b)
    assert not result.isfinite().all()
    assert count == 0
    # Only an fp32 accumulator behind an fp16 output is left to judge.
    assert coverage["non_finite_blocks"] == 8 or "own" not in coverage["routes"]


@pytest.mark.parametrize("value", ["inf", "nan"])
def test_a_wrong_infinity_among_large_values_is_still_corruption(device, out, value):
    a, b = (torch.randn(2, 128, 128, device=device) * 16).half()
    with watching(out, inject=f"site=store,step=0,value={value}") as guard:
        a @ b
    assert verdicts(guard) == [("corruption", 0)]


def test_small_bf16_products_may_flush_their_operands(device, out):
    a = (torch.rand(2048, 6, 6, device=device) * 1e-38).bfloat16()
    assert flags(out, a, torch.randn(2048, 6, 4, device=device).mul(30).bfloat16())[0] == 0


def test_a_long_sum_may_flush_every_term(device, out):
    a, b = (torch.randn(2, 128, 16384, device=device) * 5e-20).bfloat16()
    assert flags(out, a, b.T)[0] == 0


@pytest.mark.parametrize("depth", [4096, 14336])
def test_the_cpu_flags_a_fault_of_an_eighth_of_a_per_cent_at_large_depths(depth):
    a, b = torch.randn(2, 128, depth).bfloat16()
    accumulator = a.float() @ b.T.float()

    def flagged():
        scores = (round_off.scores(round_off.Unit.CPU, a, b.T, accumulator, n) for n in range(100))
        return sum(score > 1 for (score,) in scores)

    assert flagged() == 0
    accumulator[5, 7] += 0.00125 * depth**0.5
    assert flagged() >= 99


def test_collapsed_attention_heads_stay_away_from_the_verifier(out):
    """Operands of rank one whose products cancel. Some weights nearly cancel their rows as well."""
    rows, cols = torch.randn(2, 4096, 4, 1)
    left, right = torch.randn(2, 4096, 1, 4)
    right -= left * (left * right).sum(-1, True) / left.square().sum(-1, True)
    assert flags(out, rows * left, (cols * right).mT)[0] == 0


@pytest.mark.parametrize("filled", [slice(None), slice(512), slice(-512, None)])
def test_the_drift_of_a_tensor_core_is_predicted_wherever_the_terms_lie_in_k(filled):
    a, b = torch.randn(2, 128, 4096).bfloat16()
    a[:, filled] *= 16
    accumulator = torch.empty(128, 128)
    round_off.accumulate_as_hopper(a, b.T, accumulator)
    scores = [round_off.scores(round_off.Unit.HOPPER, a, b.T, accumulator, n) for n in range(50)]
    # One gain for all terms leaves 0.25 and more.
    assert torch.tensor(scores).square().mean().sqrt() < 0.2


def test_a_weight_gradient_has_room_for_terms_of_one_sign():
    a, b = torch.randn(2, 4096, 128).add(1.2).bfloat16()
    accumulator = torch.empty(128, 128)
    round_off.accumulate_as_hopper(a.T, b, accumulator)

    def worst(left):
        unit = round_off.Unit.HOPPER
        return max(round_off.scores(unit, left, b, accumulator, n)[0] for n in range(50))

    assert worst(a.T) < 1 < worst(a.T.contiguous())


@pytest.mark.parametrize(("depth", "size"), [(4096, 0.004), (16384, 0.015)])
def test_a_tensor_core_flags_a_small_fault_in_a_weight_gradient(depth, size):
    a, b = torch.randn(2, depth, 128).bfloat16()
    accumulator = torch.empty(128, 128)
    round_off.accumulate_as_hopper(a.T, b, accumulator)
    accumulator[5, 7] += size * depth**0.5
    for draw in range(20):
        assert round_off.scores(round_off.Unit.HOPPER, a.T, b, accumulator, draw)[0] > 1


def hopper(a, b):
    """The tensor core's rule, spelt out."""

    def exponent(x):
        return torch.where(x == 0, -400, (torch.frexp(x).exponent - 1).clamp(min=-126)).double()

    total = torch.zeros(len(a), b.shape[1], dtype=torch.float64)
    for x, y in zip(a.double().split(16, 1), b.double().T.split(16, 1), strict=True):
        x = x[:, None]
        grid = 2 ** (torch.maximum((exponent(x) + exponent(y)).amax(-1), exponent(total)) - 25)
        total = ((x * y / grid[..., None]).trunc().sum(-1) + (total / grid).trunc()) * grid
        last_bit = 2 ** (exponent(total) - 23)
        total = (total / last_bit).trunc() * last_bit
    return total.float()


@pytest.mark.parametrize("scale", [1, 1e-20, 1e-39])
def test_the_model_of_the_tensor_core_follows_its_rule_bit_for_bit(scale):
    a, b = (torch.randn(shape) * torch.randn(shape).mul(3).exp() for shape in ((37, 70), (70, 45)))
    a, b = (a * scale * (a > -1)).bfloat16(), (b * (scale if scale > 1e-30 else 1)).bfloat16()
    accumulator = torch.empty(37, 45)
    round_off.accumulate_as_hopper(a, b, accumulator)
    assert torch.equal(accumulator, hopper(a, b))


@pytest.mark.parametrize(
    "accumulator", [torch.empty(32, 16), torch.empty(32, 32).T, torch.empty(32)]
)
def test_accumulators_of_the_wrong_form_are_refused(accumulator):
    a = torch.ones(32, 32).bfloat16()
    with pytest.raises(ValueError, match="contiguous fp32 matrix"):
        round_off.accumulate_as_hopper(a, a, accumulator)


@pytest.mark.parametrize(
    ("score", "factor"), [(1.01, 2), (1.4, 4), (2.7, 8), (1e30, 16), (float("inf"), 2)]
)
def test_a_dismissal_widens_with_a_margin_and_up_to_the_cap(score, factor):
    assert round_off.widening_after(score) == factor
