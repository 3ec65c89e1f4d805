"""The governor in a real program. Its arithmetic is tested in C++, on a simulated clock."""

import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support import same_bits, verdicts, watching

#: So small that steps rest as soon as anything has been measured.
STARVED = "0.000001%"


def step(weight):
    weight.grad = None
    heads = (weight @ weight).view(1, 2, 32, 16)
    scaled_dot_product_attention(heads, heads, heads).sum().backward()
    return weight.grad


def weight_on(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return (torch.randn(32, 32, device=device, dtype=dtype) / 8).requires_grad_()


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls[1:]


def run_until_a_step_rests(guard, weight):
    """Returns the number of steps, each of which has one more matmul than `step` makes."""
    for steps in range(1, 100_000):
        step(weight)
        guard.step()
        if "locate" not in python_calls(lambda: torch.mm(weight, weight)):
            return steps
    raise AssertionError("no step rested")


def test_a_step_that_rests_counts_everything_and_changes_no_bit(out, device):
    weight = weight_on(device)
    expected = step(weight)
    with watching(out / "full") as full:
        step(weight)
    with watching(out, budget=STARVED) as guard:
        steps = run_until_a_step_rests(guard, weight)
        assert same_bits(step(weight), expected)
    one, coverage = full.report()["coverage"], guard.report()["coverage"]
    assert coverage["matmul"]["seen"] == 3 * (steps + 1) + steps
    assert coverage["attention"]["seen"] == steps + 1
    for row, single in ((coverage[name], one[name]) for name in ("matmul", "attention")):
        assert row["unchecked"] == {"not sampled": row["seen"] - row["checked"]}
        assert row["work_seen"] / row["seen"] == pytest.approx(single["work_seen"] / single["seen"])
    assert verdicts(guard) == []


def test_errors_are_those_of_pytorch_in_a_step_that_rests(out, device):
    weight = weight_on(device)
    with watching(out, budget=STARVED) as guard:
        run_until_a_step_rests(guard, weight)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.mm(weight, weight[:5])


def test_the_report_adds_up_what_checking_cost(out, device):
    weight = weight_on(device)
    with watching(out) as guard:
        for _ in range(20):
            step(weight)
            guard.step()
            guard.verify()
    cost = guard.report()["cost"]
    share, elapsed = cost.pop("share"), cost.pop("elapsed")
    assert cost.keys() == {"checks", "hooks", "trials", "verification", "exchanges"}
    assert min(cost["checks"], cost["hooks"]) > 0
    assert share == pytest.approx(sum(cost.values()) / elapsed)
