"""Times checked FP8 and grouped matmuls against PyTorch's own kernels, interleaved. Needs Hopper."""

import argparse
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import aegis_sdc

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
#: Rows, columns and depth.
FP8_SHAPES = {
    "llama-3-8b q": (8192, 4096, 4096),
    "llama-3-8b up": (8192, 14336, 4096),
    "llama-3-8b up, wgrad": (14336, 4096, 8192),
    "llama-3-70b up": (8192, 28672, 8192),
}
#: Routed tokens, experts, inputs and outputs.
EXPERTS = {"mixtral-8x7b": (16384, 8, 4096, 14336), "qwen3-30b-a3b": (65536, 128, 2048, 1536)}
LINE = "{name:40} {plain_us:8.1f} us {ratio:.3f}x  {added_us:7.1f} us for {megabytes:6.0f} MB"

Case = tuple[str, str, tuple[Any, ...]]


def random(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16).to(dtype)


def cases() -> Iterator[Case]:
    for name, (m, n, k) in FP8_SHAPES.items():
        a, b = random(m, k, dtype=E4M3), random(n, k, dtype=E4M3).mT
        for scaling, shapes in {"tensor": ((), ()), "row": ((m, 1), (1, n))}.items():
            scales = (torch.rand(shape, device="cuda") for shape in shapes)
            yield f"{name}, {scaling} scales", "_scaled_mm", (a, b, *scales, None, None, BF16)
    for name, (tokens, experts, k, n) in EXPERTS.items():
        shares = (0.5 + torch.rand(experts, device="cuda")).cumsum(0)
        ends = (shares / shares[-1] * tokens / 16).round().int() * 16
        x, w, dy = random(tokens, k), random(experts, n, k), random(tokens, n)
        for part, pair in {"forward": (x, w.mT), "dgrad": (dy, w), "wgrad": (dy.mT, x)}.items():
            yield f"{name}, {part}", "_grouped_mm", (*pair, ends)


def seconds(run: Callable[[], object], repeats: int) -> float:
    """The first call keeps the device busy while the host enqueues the rest."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    run()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def compare(plain: Callable[[], Any], checked: Callable[[], Any], rounds: int) -> dict[str, float]:
    if not torch.equal(plain(), checked()):
        raise SystemExit("the checked result differs from PyTorch's")
    pairs = [(seconds(plain, 3), seconds(checked, 3)) for _ in range(rounds)]
    return {
        "plain_us": 1e6 * statistics.median(base for base, _ in pairs),
        "added_us": 1e6 * statistics.median(ours - base for base, ours in pairs),
        "ratio": statistics.median(ours / base for base, ours in pairs),
    }


def host_microseconds(run: Callable[[], object]) -> float:
    best = 1.0
    for _ in range(20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            run()
        best = min(best, (time.perf_counter() - start) / 50)
    return 1e6 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    # Hooks stay once they are installed, so the plain side holds on to the original kernels.
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    originals = {
        op: functools.partial(torch.library.get_kernel(f"aten::{op}", "CUDA").call_boxed, keys)
        for op in ("_scaled_mm", "_grouped_mm")
    }
    one, small = torch.ones((), device="cuda"), random(128, 128, dtype=E4M3)
    tiny = functools.partial(torch._scaled_mm, small, small.mT, one, one, out_dtype=BF16)
    host = {"unhooked": host_microseconds(tiny)}

    rows = []
    with tempfile.TemporaryDirectory() as out, aegis_sdc.protect(out, budget="full") as guard:
        for name, op, args in cases():
            checked = functools.partial(getattr(torch, op), *args)
            size = (args[0].nbytes + args[1].nbytes + checked().nbytes) / 1e6
            times = compare(functools.partial(originals[op], *args), checked, options.rounds)
            rows.append({"name": name, "megabytes": size} | times)
            print(LINE.format(**rows[-1]), flush=True)
        host["checked"] = host_microseconds(tiny)
        guard.verify()
        report = guard.report()
    if guard.findings or report["dismissed"] or report["coverage"]["matmul"]["unchecked"]:
        raise SystemExit(f"not every call was checked and quiet: {report}")
    with tempfile.TemporaryDirectory() as out, aegis_sdc.protect(out, budget="0.001%") as guard:
        host["not sampled"] = host_microseconds(tiny)
        deadline = time.monotonic() + 0.6
        while time.monotonic() < deadline:
            tiny()
            guard.step()
        host["resting"] = min(guard.step() or host_microseconds(tiny) for _ in range(2))  # type: ignore[func-returns-value]
    print("host time of one call:", ", ".join(f"{name} {us:.1f} us" for name, us in host.items()))
    if options.json:
        setup = {"hardware": torch.cuda.get_device_name(), "torch": torch.__version__}
        options.json.write_text(json.dumps(setup | {"rows": rows, "host_us": host}, indent=1))


if __name__ == "__main__":
    main()
