"""Measures the fused attention kernels: speed, error, false alarms, and the faults they catch."""

import argparse
import contextlib
import functools
import itertools
import json
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from attention import IDENTITIES, PRETRAINED, Row, load, recordings
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import aegis_sdc
from aegis_sdc._native import scores as native
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.sensors.scores import operators, trial

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
RESULTS = ("O", "dQ", "dK", "dV")
RIVALS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


@contextlib.contextmanager
def watching(**options: Any) -> Iterator[aegis_sdc.Guard]:
    with (
        tempfile.TemporaryDirectory() as folder,
        aegis_sdc.protect(folder, budget="full", on_sdc="report", **options) as guard,
    ):
        yield guard


def draw(
    options: argparse.Namespace, name: str, batch: int, tokens: int, width: int
) -> list[Tensor]:
    """Q, K, V and dO, laid out as in a model."""
    kv_heads = options.kv_heads or options.heads
    return [
        torch.randn(batch, tokens, heads, width, device=options.device)
        .to(TYPES[name])
        .transpose(1, 2)
        for heads in (options.heads, kv_heads, kv_heads, options.heads)
    ]


def both_passes(attend: Attend, tensors: Sequence[Tensor]) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]


def by_pytorch(backend: SDPBackend, causal: bool, starts: Tensor | None = None) -> Attend:
    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            grouped = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    if starts is None:
        return dense
    lengths = starts.diff().tolist()

    def packed(*tensors: Tensor) -> Tensor:
        if starts.is_cuda and backend == SDPBackend.FLASH_ATTENTION:
            rows = (tensor[0].transpose(0, 1) for tensor in tensors)
            form = starts, starts, max(lengths), max(lengths), 0.0, causal, False
            out: Tensor = torch.ops.aten._flash_attention_forward(*rows, *form)[0]
            return out.transpose(0, 1)[None]
        return torch.cat(list(map(dense, *(tensor.split(lengths, 2) for tensor in tensors))), 2)

    return packed


def relative_error(found: Tensor, wanted: Tensor) -> float:
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


def seconds_of(attend: Attend, tensors: Sequence[Tensor], calls: int) -> float:
    device = torch.get_device_module(tensors[0].device)
    alone = tensors[0].is_cpu and torch.get_num_threads() == 1
    clock = time.thread_time if alone else time.perf_counter
    device.synchronize()
    start = clock()
    for _ in range(calls):
        both_passes(attend, tensors)
    device.synchronize()
    return (clock() - start) / calls


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Hides the open guard, since starting a new one for each timing disturbs the caches."""
    session, runtime.active = runtime.active, None
    try:
        yield
    finally:
        runtime.active = session


def race(options: argparse.Namespace, tensors: Sequence[Tensor], starts: Tensor | None) -> Row:
    ours = functools.partial(
        aegis_sdc.fused_attention, is_causal=options.causal, query_starts=starts
    )
    flash = by_pytorch(RIVALS["flash"], options.causal, starts)
    rivals = {"flash": (flash, tensors)}
    if tensors[0].is_cuda:
        rivals["cudnn"] = by_pytorch(RIVALS["cudnn"], options.causal, starts), tensors
    else:
        # Without 16-bit instructions, PyTorch's kernel is much faster in fp32.
        rivals["flash_fp32"] = flash, [tensor.float() for tensor in tensors]
    results = both_passes(ours, tensors)
    for rival in rivals.values():
        assert max(map(relative_error, results, both_passes(*rival))) < 0.02
    calls = 10 if tensors[0].is_cuda else 1

    def pairs(count: int, other: Attend, its_tensors: Sequence[Tensor]) -> tuple[float, float]:
        """The other's median time, and its median ratio to the checked run beside it."""
        theirs, checked = [], []
        for turn in range(2 * count):
            if turn % 4 in (0, 3):
                checked.append(seconds_of(ours, tensors, calls))
            else:
                with unguarded():
                    theirs.append(seconds_of(other, its_tensors, calls))
        ratios = map(operator.truediv, theirs, checked)
        return statistics.median(theirs), statistics.median(ratios)

    row: Row = {}
    with watching() as guard:
        both_passes(ours, tensors)
        seconds, ratio = pairs(options.repeats, ours, tensors)
        row["unchecked_ms"] = round(1e3 * seconds, 3)
        row["checked_ms"] = round(1e3 * seconds / ratio, 3)
        row["cost_of_checks"] = round(1 / ratio - 1, 3)
        for name, rival in rivals.items():
            seconds, ratio = pairs(options.rival_repeats or options.repeats, *rival)
            row[f"{name}_ms"] = round(1e3 * seconds, 3)
            row[f"speed_over_{name}"] = round(ratio, 2)
    coverage = guard.report()["coverage"]["scores"]
    assert coverage["checked"] == coverage["seen"]
    assert not guard.findings
    return row


def speed(options: argparse.Namespace) -> Iterator[Row]:
    """Both passes with every block checked, against PyTorch's kernels and against no checks."""
    for name, width, tokens in itertools.product(options.types, options.widths, options.tokens):
        batch = max(options.least_tokens // tokens, 1)
        row = {"type": name, "width": width, "batch": batch, "tokens": tokens}
        if options.packed:
            lengths = torch.randint(1, tokens + 1, (2 * batch,))
            starts = F.pad(lengths.cumsum(0), (1, 0)).to(options.device, torch.int32)
            tensors = draw(options, name, 1, int(lengths.sum()), width)
            yield row | {"batch": 2 * batch, "packed": True} | race(options, tensors, starts)
        else:
            yield row | race(options, draw(options, name, batch, tokens, width), None)


def errors(options: argparse.Namespace) -> Iterator[Row]:
    """Our error against fp64 over that of PyTorch's kernel: in rms, and at the worst element."""
    for name, width, tokens in itertools.product(options.types, options.widths, options.tokens):
        tensors = draw(options, name, 1, tokens, width)
        exact = both_passes(
            by_pytorch(SDPBackend.MATH, options.causal), [t.double() for t in tensors]
        )
        theirs = both_passes(by_pytorch(RIVALS["flash"], options.causal), tensors)
        ours = both_passes(
            functools.partial(aegis_sdc.fused_attention, is_causal=options.causal), tensors
        )
        row: Row = {"type": name, "width": width, "tokens": tokens}
        for result, x, y, z in zip(RESULTS, ours, theirs, exact, strict=True):
            row[result] = [
                round(float((x - z).flatten().norm(p) / (y - z).flatten().norm(p)), 2)
                for p in (2, torch.inf)
            ]
        yield row


def clean(options: argparse.Namespace) -> Iterator[Row]:
    """Checks healthy blocks of random forms and sizes until there are `--blocks` of them."""
    values = torch.randn(1 << 22, device=options.device)
    pools = {name: values.to(dtype) for name, dtype in TYPES.items()}

    def pick(*choices: Any) -> Any:
        return choices[int(torch.randint(len(choices), ()))]

    def sample(name: str, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        start = 8 * int(torch.randint((len(values) - size) // 8, ()))
        scale: float = pick(0.02, 0.3, 1.0, 3.1)
        return (pools[name][start : start + size] * scale).view(shape)

    blocks = 0
    with watching() as guard:
        while blocks < options.blocks:
            name, width = pick(*options.types), pick(*options.widths)
            # Most calls are short, so that a million blocks take minutes.
            queries, keys = (
                int(max(options.tokens) ** float(torch.rand(()) ** 2)) + 1 for _ in range(2)
            )
            batch = max(2048 // max(queries, keys) // 4, 1)
            kv_heads = pick(1, 2, 4)
            tensors = [
                sample(name, batch, heads, length, width)
                for heads, length in (
                    (4, queries),
                    (kv_heads, keys),
                    (kv_heads, keys),
                    (4, queries),
                )
            ]
            both_passes(
                functools.partial(aegis_sdc.fused_attention, is_causal=pick(False, True)), tensors
            )
            blocks += batch * 4 * -(-queries // 128)
            guard.step()
    report = guard.report()
    yield {key: report[key] for key in ("findings", "dismissed", "unsettled")} | report["coverage"][
        "scores"
    ]


def noise(options: argparse.Namespace) -> Iterator[Row]:
    """The worst healthy residual over its tolerance, on a model's own tensors."""
    for row, calls in recordings(options):
        found = []
        for tensors, rule in calls:
            q, k, v, grad = (t.to(options.device).contiguous() for t in tensors[:4])
            results = (
                *operators.forward_results(q),
                grad,
                *operators.backward_results(grad, q, k, v),
            )
            call = native.Call((q, k, v, *results), rule.scale, rule.right == 0, ())
            found.append(operators.unguarded_kernels().measure(call))
        assert not any(each.mismatches for each in found)
        worst = map(max, zip(*(each.identities for each in found), strict=True))
        yield row | {name: round(score, 3) for name, score in zip(IDENTITIES, worst, strict=True)}


def smallest_caught(attention: str, attend: Attend, tensors: Sequence[Tensor], drill: str) -> float:
    low, high = -20.0, 12.0
    while high - low > 1:
        middle = (low + high) / 2
        with watching(attention=attention, inject=f"{drill},value=add:{2**middle}") as guard:
            both_passes(attend, tensors)
        caught = [finding["verdict"] for finding in guard.findings] == ["corruption"]
        low, high = (low, middle) if caught else (middle, high)
    return 2**high


def gain(options: argparse.Namespace) -> Iterator[Row]:
    """The median least error in one element, over the tensor's rms, that ends as `corruption`."""
    attend = by_pytorch(RIVALS["flash"], options.causal)
    for name, width, tokens in itertools.product(options.types, options.widths, options.tokens):
        tensors = draw(options, name, 1, tokens, width)
        for result in IDENTITIES:
            drills = [f"site=attention:{result},step=0,seed={i}" for i in range(options.places)]
            rounded, fused = (
                statistics.median(smallest_caught(kernel, attend, tensors, d) for d in drills)
                for kernel in ("own", "fused")
            )
            yield {
                "type": name,
                "width": width,
                "tokens": tokens,
                "result": result,
                "rounded": rounded,
                "accumulators": fused,
                "gain": round(rounded / fused),
            }


class AttentionIn(torch.overrides.TorchFunctionMode):
    """Casts attention alone, so that no other rounding hides a kernel's."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        inputs = (tensor.to(self.dtype) for tensor in args[:3])
        return function(*inputs, *args[3:], **kwargs or {}).float()


def loss(options: argparse.Namespace) -> Iterator[Row]:
    """A small Llama's loss on each kernel and in fp32, as means over tenths of the run."""
    from pydoc_data.topics import topics

    text = torch.tensor(list("".join(topics.values()).encode()), device=options.device)
    short = TYPES[options.types[0]]
    for attention, dtype in (("own", torch.float32), ("own", short), ("fused", short)):
        torch.manual_seed(0)
        model = load("random", options.tokens[0])[0].requires_grad_().to(options.device)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
        losses = []
        with watching(attention=attention) as guard:
            for _ in range(options.steps):
                ids = text[
                    torch.randint(len(text) - options.tokens[0], (2, 1))
                    + torch.arange(options.tokens[0])
                ]
                with AttentionIn(dtype):
                    value = model(ids, labels=ids, use_cache=False).loss
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                losses.append(value.item())
        assert not guard.findings
        curve = [round(float(part.mean()), 4) for part in torch.tensor(losses).chunk(10)]
        report = guard.report()
        yield {
            "attention": attention,
            "type": str(dtype),
            "loss": curve,
            "fused_calls": report["coverage"].get("scores", {}).get("checked", 0),
            "dismissed": report["dismissed"],
        }


def main() -> None:
    measures = {measure.__name__: measure for measure in (speed, errors, clean, noise, gain, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 333, 1024, 8192])
    parser.add_argument("--least-tokens", type=int, default=2048, help="short calls get a batch")
    parser.add_argument("--packed", action="store_true", help="random lengths up to --tokens")
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["bf16"])
    parser.add_argument("--widths", type=int, nargs="+", choices=[64, 128], default=[64, 128])
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--kv-heads", type=int)
    parser.add_argument("--models", nargs="+", choices=["random", *PRETRAINED], default=["random"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--rival-repeats", type=int, help="fewer, if PyTorch's kernel is slow")
    parser.add_argument("--places", type=int, default=5)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    for name, width in itertools.product(options.types, options.widths):
        if reason := trial.obstacle(draw(options, name, 1, 1, width)[0]):
            raise SystemExit(f"the fused kernels are not in use: {reason}")
    torch.manual_seed(0)
    setting = {"torch": torch.__version__, "threads": torch.get_num_threads()}
    for row in measures[options.measure](options):
        print(json.dumps(row | setting | {"load": round(os.getloadavg()[0], 1)}), flush=True)


if __name__ == "__main__":
    main()
