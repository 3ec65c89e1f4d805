"""Detect silent data corruption in PyTorch training. Importing this does not import PyTorch."""

from typing import TYPE_CHECKING, Any

from aegis_sdc.guard import Guard, WrongResult, protect
from aegis_sdc.repetition import fingerprint, repeated
from aegis_sdc.report import read_report

if TYPE_CHECKING:
    from aegis_sdc.pytorch.sensors.scores.function import fused_attention as fused_attention

#: `fused_attention` is left out, since it imports PyTorch.
__all__ = ["Guard", "WrongResult", "fingerprint", "protect", "read_report", "repeated"]


def __getattr__(name: str) -> Any:
    if name != "fused_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aegis_sdc.pytorch.sensors.scores.function import fused_attention

    return fused_attention
