"""Measures what the sensors catch, and how often they are wrong. Exits 1 after a false alarm.

Results add up in one folder, so the parts can run at different times.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

from aegis_sdc.offline.progress import Progress as Bar
from aegis_sdc.settings import Settings

from . import cases, drills, latency, loss_watch, presets, results, sizes, soak
from .models import MODELS
from .training import PRECISIONS, Progress, Recipe, Row, best_precision

PARTS = [*presets.QUICK, "summary"]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.campaign", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--out", type=Path, default=Path("build/campaign"))
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--thorough", action="store_true", help="every case, as on a GPU; a CPU gets a sample")
    add("--models", nargs="+", choices=MODELS, help="in place of each part's own")
    add("--precision", choices=PRECISIONS, help="by default bf16, or fp32 on a CPU without AVX-512")
    add("--seed", type=int, default=0)
    add("--tag", help="keeps these results beside earlier ones of the same model")

    add = parser.add_argument_group("drills").add_argument
    add("--sites", nargs="+", choices=cases.SITES, default=list(cases.SITES))
    add("--timings", nargs="+", choices=cases.TIMINGS, default=list(cases.TIMINGS))
    add("--per-site", type=int, help="cases drawn for each site")
    add("--patience", type=int, default=6, help="steps to wait for a verdict")

    add = parser.add_argument_group("sizes").add_argument
    add("--places", type=int, default=50, help="faults in each matmul, for the curves")
    add("--verified", type=int, default=10, help="and through the verifier, of the target's size")
    add("--per-shape", type=int, default=1, help="matmuls of each shape")
    add("--batches", type=int, default=2, help="healthy batches that set the thresholds")
    add("--train", type=int, default=2, help="steps before the operands are taken")
    add("--hopper-model", action="store_true", help="multiply with the model of its tensor core")

    add = parser.add_argument_group("loss and latency").add_argument
    add("--runs", type=int, default=20, help="for each size or rate")
    add("--rates", nargs="+", type=float, default=[0.1, 0.01, 0.001], help="faults per matmul")
    add("--budget", default=Settings.budget)
    add("--settle", type=int, default=20, help="steps before the fault starts")
    add("--most-steps", type=int, default=2000)

    add = parser.add_argument_group("soak").add_argument
    add("--blocks", type=float, default=1e8, help="the total to reach, earlier runs included")
    add("--precisions", nargs="+", choices=PRECISIONS, default=soak.PRECISIONS, help="drawn from")
    add("--run-seconds", type=float, default=5)
    return parser.parse_args(arguments)


def measure(part: str, model: str, options: argparse.Namespace, progress: Progress) -> list[Row]:
    device, seed = options.device, options.seed
    recipe = Recipe(model, options.precision or best_precision(device), seed=seed)
    if part == "drills":
        table = cases.table(options.sites, options.timings, options.per_site, f"{seed} {model}")
        return drills.run(recipe, device, table, options.patience, progress)
    if part == "sizes":
        plan = sizes.Plan(
            options.train,
            options.batches,
            options.per_shape,
            options.places,
            options.verified,
            options.hopper_model,
        )
        return sizes.run(recipe, device, plan, progress)
    if part == "loss":
        return loss_watch.run(recipe, device, options.runs, progress)
    watch = latency.Plan(options.budget, options.settle, options.most_steps)
    return latency.run(recipe, device, watch, options.rates, options.runs, progress)


def name_of(model: str, options: argparse.Namespace) -> str:
    parts = model, options.precision, "hopper" if options.hopper_model else "", options.tag
    return "-".join(filter(None, parts))


def run(part: str, arguments: list[str], progress: Progress) -> None:
    options = parse(arguments)
    if part == "soak":
        models = options.models or list(soak.MODELS)
        plan = soak.Plan(models, options.precisions, options.blocks, options.run_seconds)
        soak.run(options.out, options.device, plan, options.seed, progress)
        return
    setup = {"arguments": arguments, "device": options.device, "torch": torch.__version__}
    for model in options.models:
        if progress(part, 0):
            rows = measure(part, model, options, progress)
            results.save(options.out, part, name_of(model, options), setup, rows)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    plan = presets.THOROUGH if options.thorough or options.device != "cpu" else presets.QUICK
    with Bar() as progress:
        for part in options.parts:
            # Models of the user's choice take the part's first preset alone.
            for preset in plan.get(part, [])[: 1 if options.models else None]:
                run(part, [*preset.split(), *arguments], progress)
    print(results.summarise(options.out))
    return 1 if results.false_alarms(options.out) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
