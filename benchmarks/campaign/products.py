"""Real matmuls with their fp32 accumulators, and the places in them where faults go."""

import dataclasses
import random
from collections import defaultdict

import torch

from aegis_sdc._native import round_off

from .operators import BLOCK, Matmuls, in_backward
from .training import Training


@dataclasses.dataclass(frozen=True)
class Product:
    part: str
    a: torch.Tensor
    b: torch.Tensor

    @property
    def name(self) -> str:
        return f"{self.part} {self.a.shape[0]}x{self.a.shape[1]}x{self.b.shape[1]}"


@dataclasses.dataclass(frozen=True)
class Place:
    """One element of a product, with its block's operands and accumulators in host memory."""

    row: int
    col: int
    a: torch.Tensor
    b: torch.Tensor
    block: torch.Tensor
    #: The block's rms, with the sign of the fault.
    unit: float

    @property
    def inside(self) -> tuple[int, int]:
        return self.row % BLOCK, self.col % BLOCK

    def spoilt(self, size: float) -> torch.Tensor:
        block = self.block.clone()
        block[self.inside] += size * self.unit
        return block


def capture(training: Training, batches: int, per_shape: int) -> list[list[Product]]:
    """Up to `per_shape` of a step's large matmuls of each shape, in bf16, on `batches` batches."""
    least_side = training.model.config.hidden_size // 4
    steps: list[list[Product]] = []

    def keep(a: torch.Tensor, b: torch.Tensor) -> None:
        if a.dim() == 2 and sorted((*a.shape, b.shape[1]))[1] >= least_side:
            part = "forward" if not in_backward() else "wgrad" if a.stride(0) == 1 else "dgrad"
            steps[-1].append(Product(part, a.detach(), b.detach()))

    for _ in range(batches):
        steps.append([])
        with Matmuls(keep):
            training.differentiate()
        training.model.zero_grad()
    kinds = defaultdict(list)
    for products in zip(*steps, strict=True):
        kinds[products[0].name].append(list(products))
    draw = random.Random(training.recipe.seed)
    return [
        [Product(each.part, each.a.bfloat16(), each.b.bfloat16()) for each in products]
        for kind in kinds.values()
        for products in draw.sample(kind, min(per_shape, len(kind)))
    ]


def unit_for(device: torch.device, modelled: bool) -> round_off.Unit:
    return round_off.Unit.HOPPER if modelled or device.type != "cpu" else round_off.Unit.CPU


def accumulate(product: Product, modelled: bool) -> torch.Tensor:
    a, b = product.a, product.b
    if not modelled:
        return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()
    accumulator = torch.empty(a.shape[0], b.shape[1])
    round_off.accumulate_as_hopper(a.cpu(), b.cpu(), accumulator)
    return accumulator.to(a.device)


def draw_places(
    product: Product, accumulator: torch.Tensor, count: int, draw: random.Random
) -> list[Place]:
    """Blocks that are all zero have no rms to measure a fault by, and are left out."""
    a, b, accumulator = product.a.cpu(), product.b.cpu(), accumulator.cpu()
    places = []
    for _ in range(count):
        row, col = map(draw.randrange, accumulator.shape)
        rows, cols = (slice(at - at % BLOCK, at - at % BLOCK + BLOCK) for at in (row, col))
        block = accumulator[rows, cols].contiguous()
        if rms := block.double().square().mean().sqrt().item():
            places.append(Place(row, col, a[rows], b[:, cols], block, rms * draw.choice((-1, 1))))
    return places
