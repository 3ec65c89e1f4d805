"""One training loop for every part of the campaign, and a guard to put around it."""

import contextlib
import dataclasses
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import aegis_sdc

from .models import MODELS, build, text_for

#: Takes the name of a part and the share of it that is done. False asks for an early end.
Progress = Callable[[str, float], bool]
Row = dict[str, Any]

#: The type of the weights, and that of autocast.
PRECISIONS = {
    "bf16": (torch.bfloat16, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "fp16-mixed": (torch.float32, torch.float16),
    "tf32": (torch.float32, None),
    "fp32": (torch.float32, None),
    "fp64": (torch.float64, None),
}
#: Each with a learning rate that suits a small model from scratch.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, 2e-3, {"fused": True}),
    "sgd": (torch.optim.SGD, 0.1, {"momentum": 0.9}),
    "rmsprop": (torch.optim.RMSprop, 5e-4, {}),
    "adafactor": (torch.optim.Adafactor, 1e-2, {}),
    "muon": (torch.optim.Muon, 1e-2, {}),
}
CHECKPOINTS = ("none", "non-reentrant", "reentrant")
_FINE_TUNING = 0.02
#: Wider models get a learning rate that is smaller in proportion.
_SMALL_WIDTH = 256


def best_precision(device: str) -> str:
    """bf16, unless the matmul sensor cannot see its accumulators on this device."""
    hidden = device == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512"
    return "fp32" if hidden else "bf16"


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str
    precision: str = "bf16"
    optimizer: str = "adamw"
    checkpoint: str = "none"
    #: Multiplies the learning rate.
    haste: float = 1
    seed: int = 0


class Training:
    def __init__(self, recipe: Recipe, device: str) -> None:
        self.recipe, self.device = recipe, torch.device(device)
        self.sequences = MODELS[recipe.model].batch[self.device.type != "cpu"]
        weights, self._autocast = PRECISIONS[recipe.precision]
        torch.manual_seed(recipe.seed)
        torch.backends.cuda.matmul.allow_tf32 = recipe.precision == "tf32"
        with self.device:
            self.model: Any = build(recipe.model).to(self.device, weights)
        if recipe.checkpoint != "none":
            reentrant = recipe.checkpoint == "reentrant"
            with warnings.catch_warnings():
                # Its successor is missing from older releases.
                warnings.simplefilter("ignore", FutureWarning)
                self.model.gradient_checkpointing_enable({"use_reentrant": reentrant})  # type: ignore[operator]
        #: What `step` calls: the model, or a wrapper around it.
        self.forward: Callable[..., Any] = self.model
        self._start: list[torch.Tensor] = []
        self._begin(recipe.seed)

    def _begin(self, seed: int) -> None:
        torch.manual_seed(seed)
        make, rate, options = OPTIMIZERS[self.recipe.optimizer]
        config = MODELS[self.recipe.model].config
        rate *= min(1, _SMALL_WIDTH / config["hidden_size"]) if config else _FINE_TUNING
        rate *= self.recipe.haste
        matrices_only = make is torch.optim.Muon
        weights = [w for w in self.model.parameters() if w.dim() == 2 or not matrices_only]
        self._optimizer = make(weights, lr=rate, **options)
        self._scaler = torch.GradScaler(self.device.type, enabled=self._autocast == torch.float16)

    def remember(self) -> None:
        self._start = [weight.detach().clone() for weight in self.model.parameters()]

    def rewind(self, seed: int) -> None:
        """Go back to the remembered weights, with a new optimizer and the batches of `seed`."""
        with torch.no_grad():
            torch._foreach_copy_(list(self.model.parameters()), self._start)
        self._begin(seed)

    def differentiate(self) -> torch.Tensor:
        model, text = MODELS[self.recipe.model], text_for(self.recipe.model)
        starts = torch.randint(len(text) - model.tokens, (self.sequences, 1))
        batch = text[starts + torch.arange(model.tokens)].to(self.device)
        with torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None):
            loss: torch.Tensor = self.forward(batch, labels=batch, use_cache=False).loss
        self._scaler.scale(loss).backward()
        return loss

    def update(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.model.zero_grad()

    def step(self) -> float:
        loss = self.differentiate()
        self.update()
        return loss.item()


@contextlib.contextmanager
def guarded(**options: Any) -> Iterator[aegis_sdc.Guard]:
    """A guard that never stops the program, and whose files and messages are thrown away."""
    with tempfile.TemporaryDirectory() as out, open(os.devnull, "w") as nowhere:
        sys.stderr.flush()
        terminal = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            with aegis_sdc.protect(out, on_sdc="report", **options) as guard:
                yield guard
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def alarms(report: Row) -> list[Row]:
    return [finding for finding in report["findings"] if finding["verdict"] != "unrepeatable"]


def confirmations(report: Row) -> list[Row]:
    return [finding for finding in alarms(report) if finding["verdict"] != "suspect"]
