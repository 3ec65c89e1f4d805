"""The fused kernel, at sizes that give each SM several tiles."""

import pytest
import torch

from support import same_bits, verdicts, watching


@pytest.fixture
def randn(device):
    if device != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return lambda *shape: torch.randn(*shape, device=device, dtype=torch.bfloat16)


def routes(guard):
    return guard.report()["coverage"]["matmul"]["routes"]


def assert_fused_and_quiet(out, work, repeats=3):
    expected = work()
    with watching(out) as guard:
        for _ in range(2):  # A large trial waits for the end of a step.
            assert same_bits(work(), expected)
            guard.step()
            guard.verify()
        before = routes(guard).get("fused", 0)
        for result in [work() for _ in range(repeats)]:
            assert same_bits(result, expected)
        assert routes(guard).get("fused", 0) - before == repeats, routes(guard)
    report = guard.report()
    assert (report["findings"], report["warnings"], report["dismissed"]) == ([], {}, 0)


@pytest.mark.parametrize("part", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096), (8192, 1024), (8192, 28672)],
)
def test_llama_shapes_take_the_fused_route(randn, out, inputs, outputs, part):
    x, w, dy = randn(8192, inputs), randn(outputs, inputs), randn(8192, outputs)
    a, b = {"forward": (x, w.T), "dgrad": (dy, w), "wgrad": (dy.T, x)}[part]
    assert_fused_and_quiet(out, lambda: a @ b, repeats=2)


@pytest.mark.parametrize("depth", [264, 1096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["plain", "bias", "matrix", "in place", "batch"])
def test_ragged_forms_take_the_fused_route(randn, out, form, dtype, depth):
    a, b, c = (randn(*s).to(dtype) for s in [(4200, depth), (depth, 3208), (4200, 3208)])
    work = {
        "plain": lambda: a @ b,
        "bias": lambda: torch.addmm(c[0], a, b),
        "matrix": lambda: torch.addmm(c, a, b, alpha=0.5, beta=2),
        "in place": lambda: c.clone().addmm_(a, b),
        "batch": lambda: torch.bmm(a.unflatten(0, (3, -1)), b.expand(3, -1, -1)),
    }[form]
    assert_fused_and_quiet(out, work)


def test_the_judge_sees_finished_sums_while_another_stream_takes_sms(randn, out):
    operands, b, noise = randn(8, 4096, 512), randn(512, 4096), randn(2048, 2048)
    other = torch.cuda.Stream()
    torch.cuda.synchronize()
    with watching(out) as guard:
        for i in range(400):
            operands[i % 8] @ b
            with torch.cuda.stream(other):
                noise.sin()
            if i < 2:
                guard.verify()
    report = guard.report()
    assert (report["findings"], report["dismissed"], report["unsettled"]) == ([], 0, 0)
    assert routes(guard)["fused"] >= 398


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("depth", "fault"),
    [
        (4096, "site=matmul,value=add:0.004"),
        (16384, "site=matmul,value=add:0.015"),
        (512, "site=store,value=bit:16"),
    ],
)
def test_the_smallest_promised_fault_is_corruption(randn, out, depth, fault, seed):
    a, b = randn(4096, depth), randn(depth, 4096)
    with watching(out, inject=f"{fault},step=2,seed={seed}") as guard:
        for _ in range(3):
            a @ b
            guard.step()
            guard.verify()
    assert verdicts(guard) == [("corruption", 2)]
    assert guard.findings[0]["route"] == "fused"
