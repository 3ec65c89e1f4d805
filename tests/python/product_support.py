"""Calls of FP8 and grouped matmuls, and what a guard makes of one."""

import functools
import math

import torch

from support import same_bits, watching

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
#: Ragged, with empty groups at both ends and in the middle, and padding. FP8 kernels need
#: multiples of 16.
ENDS = (0, 144, 144, 160, 304, 304)
TOKENS = 320


def grouped_operands(form, dtype=torch.bfloat16, device="cpu", ends=ENDS):
    """What lies past the last group is NaN."""
    groups, m, n, k = len(ends), 48, 144, 32
    a_shape, b_shape = {
        "rows": ((TOKENS, k), (groups, n, k)),
        "columns": ((groups, m, k), (TOKENS, k)),
        "depth": ((m, TOKENS), (n, TOKENS)),
        "batch": ((groups, m, k), (groups, n, k)),
    }[form]
    a, b = (torch.randn(shape, device=device) for shape in (a_shape, b_shape))
    for operand in (a, b):
        if operand.dim() == 2:
            (operand.mT if form == "depth" else operand)[ends[-1] :].fill_(math.nan)
    if form == "depth" and dtype != E4M3:
        # Only in the layout of a weight gradient does Hopper's kernel take a group without depth.
        a, b = (operand.mT.contiguous().mT for operand in (a, b))
    return a.to(dtype), b.to(dtype).mT, None if form == "batch" else _offsets(ends, device)


@functools.cache
def _offsets(ends, device):
    """Kept, since a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(ends, dtype=torch.int32, device=device)


def written(result, form):
    return {"rows": result[: ENDS[-1]], "columns": result[:, : ENDS[-1]]}.get(form, result)


def fp8_operands(m=160, n=144, k=512, device="cpu", left=E4M3):
    a, b = (torch.randn(lines, k, device=device) for lines in (m, n))
    return a.to(left), b.to(E4M3).mT


def random_scales(*shape, device="cpu"):
    return 0.5 + torch.rand(shape, device=device)


def captured(work, guard=None):
    """Warm up on a side stream, as PyTorch asks, and capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
            if guard is not None:
                guard.step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def observe(out, call, inject=None, sensor="matmul"):
    """Runs `call`, which returns a tensor, with and without a guard."""
    torch.manual_seed(0)
    plain, state = call(), torch.get_rng_state()
    torch.manual_seed(0)
    with watching(out, **({"inject": inject} if inject else {})) as guard:
        checked = call()
    report = guard.report()
    return {
        "same": same_bits(plain, checked),
        "same_random_state": same_bits(state, torch.get_rng_state()),
        "coverage": report["coverage"].get(sensor),
        "dismissed": report["dismissed"],
        "findings": guard.findings,
    }


def assert_quiet(seen, checked=1):
    assert (seen["same"], seen["same_random_state"], seen["findings"]) == (True, True, [])
    coverage = seen["coverage"]
    assert (coverage["checked"], coverage["non_finite_blocks"]) == (checked, 0), coverage
    assert seen["dismissed"] == 0


def assert_caught(seen, op, verdict="corruption"):
    assert {(f["verdict"], f["op"]) for f in seen["findings"]} == {(verdict, op)}
    assert seen["same_random_state"]
    assert all(finding["replayed"] for finding in seen["findings"])
