"""Times checked FP8 and grouped matmuls against PyTorch's own kernels, interleaved."""

import argparse
import functools
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import aegis_sdc
from aegis_sdc._native.product import run_inside

#: Rows, columns and depth.
FP8_SHAPES = {
    "cuda": {
        "llama-3-8b q": (8192, 4096, 4096),
        "llama-3-8b up": (8192, 14336, 4096),
        "llama-3-8b up, wgrad": (14336, 4096, 8192),
        "llama-3-70b up": (8192, 28672, 8192),
    },
    "cpu": {"small": (512, 1024, 1024)},
}
#: Routed tokens, experts, inputs and outputs.
EXPERTS = {
    "cuda": {"mixtral-8x7b": (16384, 8, 4096, 14336), "qwen3-30b-a3b": (65536, 128, 2048, 1536)},
    "cpu": {"small experts": (1024, 8, 512, 1536)},
}
#: On the CPU, narrower results are made of plain matmuls, which `matmul.py` times.
TYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
E4M3 = torch.float8_e4m3fn
#: Long enough for steps to begin to rest.
HOST_SECONDS = 1
LINE = "{name:40} {plain_us:8.1f} us {ratio:.3f}x  {added_us:7.1f} us for {megabytes:6.0f} MB"

Case = tuple[str, str, tuple[Any, ...]]
Run = Callable[[], Any]


def cases(device: str) -> Iterator[Case]:
    dtype = TYPES[device]
    random = functools.partial(torch.randn, device=device, dtype=dtype)
    for name, (m, n, k) in FP8_SHAPES[device].items():
        a, b = random(m, k).to(E4M3), random(n, k).to(E4M3).mT
        for scaling, shapes in {"tensor": ((), ()), "row": ((m, 1), (1, n))}.items():
            scales = (torch.rand(shape, device=device) for shape in shapes)
            yield f"{name}, {scaling} scales", "_scaled_mm", (a, b, *scales, None, None, dtype)
    for name, (tokens, experts, k, n) in EXPERTS[device].items():
        shares = (0.5 + torch.rand(experts, device=device)).cumsum(0)
        ends = (shares / shares[-1] * tokens).round().int()
        x, w, dy = random(tokens, k), random(experts, n, k), random(tokens, n)
        for part, pair in {"forward": (x, w.mT), "dgrad": (dy, w), "wgrad": (dy.mT, x)}.items():
            yield f"{name}, {part}", "_grouped_mm", (*pair, ends)


def seconds(run: Run, device: str, repeats: int = 3) -> float:
    if device == "cpu":
        begun = time.thread_time()
        run()
        return time.thread_time() - begun
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    # The first call keeps the device busy while the host enqueues the rest.
    run()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def compare(plain: Run, checked: Run, device: str, rounds: int) -> dict[str, float]:
    if not torch.equal(plain(), checked()):
        raise SystemExit("the checked result differs from PyTorch's")
    pairs = [(seconds(plain, device), seconds(checked, device)) for _ in range(rounds)]
    return {
        "plain_us": 1e6 * statistics.median(base for base, _ in pairs),
        "added_us": 1e6 * statistics.median(ours - base for base, ours in pairs),
        "ratio": statistics.median(ours / base for base, ours in pairs),
    }


def host_microseconds(run: Run, device: str, end_step: Run = lambda: None) -> float:
    """The least of many short steps, each of which fits the device's queue."""
    best, deadline = 1.0, time.monotonic() + HOST_SECONDS
    while time.monotonic() < deadline:
        end_step()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(10):
            run()
        best = min(best, (time.perf_counter() - start) / 10)
    return 1e6 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TYPES, default="cpu", help="a GPU must be Hopper")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = options.device
    torch.set_num_threads(1)

    # Hooks stay once they are installed, so the plain side holds on to the original kernels.
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))
    originals = {
        op: torch.library.get_kernel(f"aten::{op}", device.upper()).call_boxed
        for op in ("_scaled_mm", "_grouped_mm")
    }
    small = torch.ones(1, 16, 16, device=device, dtype=TYPES[device])
    ends = torch.tensor([16], dtype=torch.int32, device=device)
    tiny = functools.partial(torch._grouped_mm, small[0], small, ends)
    host = {"unhooked": host_microseconds(tiny, device)}

    rows = []
    with tempfile.TemporaryDirectory() as out:
        with aegis_sdc.protect(out, budget="full") as guard:
            for name, op, args in cases(device):
                plain = functools.partial(run_inside, originals[op], (keys, *args), {})
                checked = functools.partial(getattr(torch, op), *args)
                size = (args[0].nbytes + args[1].nbytes + checked().nbytes) / 1e6
                times = compare(plain, checked, device, options.rounds)
                rows.append({"name": name, "megabytes": size} | times)
                print(LINE.format(**rows[-1]), flush=True)
            host["checked"] = host_microseconds(tiny, device)
        report = guard.report()
        if guard.findings or report["dismissed"] or report["coverage"]["matmul"]["unchecked"]:
            raise SystemExit(f"not every call was checked and quiet: {report}")
        with aegis_sdc.protect(out, budget="0.000001%") as guard:
            host["resting"] = host_microseconds(tiny, device, guard.step)
    print("host time of one call:", ", ".join(f"{name} {us:.1f} us" for name, us in host.items()))
    if options.json:
        hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
        setup = {"hardware": hardware, "torch": torch.__version__}
        options.json.write_text(json.dumps(setup | {"rows": rows, "host_us": host}, indent=1))


if __name__ == "__main__":
    main()
