"""The baselines, and our own checksum without its verifier, behind one interface."""

import dataclasses
import importlib
import importlib.util
from typing import Any, Protocol

import torch

from aegis_sdc._native import round_off

from .operators import BLOCK
from .products import Place, Product


class Detector(Protocol):
    def learn(self, product: Product, accumulator: torch.Tensor) -> None:
        """Raise the threshold just so far that this healthy product passes."""

    def flags(self, place: Place, size: float) -> bool:
        """Whether it flags the product last learnt, with a fault of `size` at the place."""


class PlainSums:
    """The AEGIS paper's: C1 against A(B1) in fp32, with one absolute threshold per operator.

    It adds the same test of the columns for weight gradients only.
    """

    def __init__(self, dtype: torch.dtype, columns: bool) -> None:
        self._dtype, self._columns = dtype, columns
        self._thresholds = [0.0, 0.0]
        self._residuals: list[torch.Tensor] = []

    def learn(self, product: Product, accumulator: torch.Tensor) -> None:
        a, b, out = product.a.float(), product.b.float(), accumulator.to(self._dtype).float()
        self._residuals = [(out.sum(1) - a @ b.sum(1)).cpu()]
        if self._columns and product.part == "wgrad":
            self._residuals.append((out.sum(0) - a.sum(0) @ b).cpu())
        for axis, residuals in enumerate(self._residuals):
            self._thresholds[axis] = max(self._thresholds[axis], residuals.abs().max().item())

    def flags(self, place: Place, size: float) -> bool:
        right = place.block[place.inside]
        change = (right + size * place.unit).to(self._dtype).item() - right.to(self._dtype).item()
        lines = zip(self._residuals, (place.row, place.col), self._thresholds, strict=False)
        return any(abs(residuals[at].item() + change) > limit for residuals, at, limit in lines)


@dataclasses.dataclass
class SdcGuard:
    """`sdcguard.check_matmul` on the bf16 output."""

    threshold: float = 0

    def _score(self, a: torch.Tensor, b: torch.Tensor, accumulator: torch.Tensor) -> float:
        peer: Any = importlib.import_module("sdcguard")
        return float(peer.check_matmul(a, b, accumulator.bfloat16()).max_z)

    def learn(self, product: Product, accumulator: torch.Tensor) -> None:
        self.threshold = max(self.threshold, self._score(product.a, product.b, accumulator))

    def flags(self, place: Place, size: float) -> bool:
        # It judges each row of 128 columns by itself.
        row = slice(place.row % BLOCK, place.row % BLOCK + 1)
        return self._score(place.a[row], place.b, place.spoilt(size)[row]) > self.threshold


@dataclasses.dataclass
class BlockChecksum:
    """Ours, with the library's tolerance or, like the baselines, a `tuned` one."""

    unit: round_off.Unit
    tuned: bool = False
    worst_healthy: float = 0

    @property
    def threshold(self) -> float:
        if self.tuned:
            return self.worst_healthy
        return round_off.widening_after(self.worst_healthy) if self.worst_healthy > 1 else 1

    def learn(self, product: Product, accumulator: torch.Tensor) -> None:
        scores = round_off.scores(self.unit, product.a.cpu(), product.b.cpu(), accumulator.cpu(), 0)
        self.worst_healthy = max(self.worst_healthy, *scores)

    def flags(self, place: Place, size: float) -> bool:
        return self.flags_block(place, place.spoilt(size))

    def flags_block(self, place: Place, block: torch.Tensor) -> bool:
        # A tuned threshold holds only for the weights that it was learnt with.
        draw = 0 if self.tuned else place.row + place.col
        return round_off.scores(self.unit, place.a, place.b, block, draw)[0] > self.threshold


def baselines(columns: bool) -> dict[str, Detector]:
    detectors: dict[str, Detector] = {
        f"{name}, {precision}": PlainSums(dtype, both)
        for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for name, both in (("row", False), ("row and column", True))
        if columns or not both
    }
    return detectors | ({"sdcguard": SdcGuard()} if importlib.util.find_spec("sdcguard") else {})
