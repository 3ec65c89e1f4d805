"""Times a checked matmul against PyTorch's own kernel, interleaved."""

import argparse
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import aegis_sdc

#: Tokens, inputs and outputs of the linear layers that each name lists.
LAYERS = {
    "llama-3-8b q, o": (8192, 4096, 4096),
    "llama-3-8b k, v": (8192, 4096, 1024),
    "llama-3-8b gate, up": (8192, 4096, 14336),
    "llama-3-8b down": (8192, 14336, 4096),
    "llama-3-70b q, o": (8192, 8192, 8192),
    "llama-3-70b k, v": (8192, 8192, 1024),
    "llama-3-70b gate, up": (8192, 8192, 28672),
    "llama-3-70b down": (8192, 28672, 8192),
    "gpt-2 up": (1024, 768, 3072),
    "odd": (1000, 1096, 520),
    "small": (256, 256, 256),
    "tiny": (33, 72, 40),
}
#: These are timed only on a GPU, unless they are asked for.
LARGEST = "llama-3-70b"
LINE = "{layer:20} {part:8} {mnk!s:22} {route:6} {plain_us:10.1f} us {ratio:.3f}x"
PARTS = ("forward", "dgrad", "wgrad")


def operands(part: str, tokens: int, inputs: int, outputs: int, **kind: Any) -> list[torch.Tensor]:
    x, w, dy = (
        torch.randn(s, **kind) for s in [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
    )
    return {"forward": [x, w.t()], "dgrad": [dy, w], "wgrad": [dy.t(), x]}[part]


def seconds(run: Callable[[], object], device: str, repeats: int = 1) -> float:
    """One thread's CPU time is not disturbed by other jobs, so it is used where it can be."""
    on_gpu = device == "cuda"
    clock = time.perf_counter if on_gpu or torch.get_num_threads() > 1 else time.thread_time
    wait: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = clock()
    for _ in range(repeats):
        run()
    wait()
    return (clock() - start) / repeats


def measure(
    guard: aegis_sdc.Guard,
    plain_mm: Callable[..., torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    rounds: int,
) -> dict[str, Any]:
    device = a.device.type
    for _ in range(6):
        torch.mm(a, b)
        guard.step()
        guard.verify()
    before = guard.report()["coverage"]["matmul"]["routes"]
    if not torch.equal(torch.mm(a, b), plain_mm(a, b)):
        raise SystemExit("the checked result differs from PyTorch's")
    after = guard.report()["coverage"]["matmul"]["routes"]

    variants = {"plain": lambda: plain_mm(a, b), "checked": lambda: torch.mm(a, b)}
    repeats = max(1, round(0.01 / seconds(variants["plain"], device)))
    times: dict[str, list[float]] = {name: [] for name in variants}
    for turn in range(rounds):
        for name in sorted(variants, reverse=turn % 2 == 1):
            times[name].append(seconds(variants[name], device, repeats))
    ratios = [ours / base for ours, base in zip(times["checked"], times["plain"], strict=True)]
    return {
        "route": next(name for name in after if after[name] != before.get(name)),
        "plain_us": statistics.median(times["plain"]) * 1e6,
        "ratio": statistics.median(ratios),
        "quartiles": statistics.quantiles(ratios)[::2],
    }


def whole_layers(rows: list[dict[str, Any]]) -> dict[str, float]:
    """The ratio over all 21 matmuls of a transformer layer, for each model that has them all."""
    ratios = {}
    for model in ("llama-3-8b", LARGEST):
        calls = [
            row for row in rows if row["layer"].startswith(model) for _ in row["layer"].split(",")
        ]
        if len(calls) == 7 * len(PARTS):
            ratios[model] = statistics.fmean(
                [call["ratio"] for call in calls], [call["plain_us"] for call in calls]
            )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"]
    )
    parser.add_argument(
        "--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32", "float64"]
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, help="the most tokens; by default 1,024 on the CPU")
    parser.add_argument("--layers", default="", help="only those whose name has this text")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    most_tokens = options.tokens or (1024 if options.device == "cpu" else 8192)
    kind = {"device": options.device, "dtype": getattr(torch, options.dtype)}

    # Hooks stay once they are installed, so the plain side holds on to the original kernel.
    def plain_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = original.call_boxed(keys, a, b)
        return result

    original = torch.library.get_kernel("aten::mm", options.device.upper())
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, options.device.upper()))
    rows = []
    with tempfile.TemporaryDirectory() as out, aegis_sdc.protect(out, budget="full") as guard:
        for layer, (tokens, inputs, outputs) in LAYERS.items():
            if layer.startswith(LARGEST) and options.device == "cpu" and not options.layers:
                continue
            for part in PARTS if options.layers in layer else ():
                a, b = operands(part, min(tokens, most_tokens), inputs, outputs, **kind)
                row: dict[str, Any] = {
                    "layer": layer,
                    "part": part,
                    "mnk": [a.shape[0], b.shape[1], a.shape[1]],
                }
                row |= measure(guard, plain_mm, a, b, options.rounds)
                rows.append(row)
                print(LINE.format(**row), flush=True)
    totals = whole_layers(rows)
    for model, ratio in totals.items():
        print(f"{model}, a whole layer: {ratio:.3f}x")
    if options.json:
        hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
        setup = {
            "hardware": hardware,
            "torch": torch.__version__,
            "dtype": options.dtype,
            "threads": options.threads,
        }
        options.json.write_text(json.dumps(setup | {"rows": rows, "layers": totals}, indent=1))


if __name__ == "__main__":
    main()
