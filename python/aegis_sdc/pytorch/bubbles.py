"""Offers the waits of `torch.distributed.pipelining`'s schedules to the verifier."""

from typing import Any

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.patching import Function, wrap_on_import


def _with_bubble(wait: Function) -> Function:
    def bubble_and_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        # The transfer is already under way. On a GPU, the replay gets onto the stream before the
        # stream's wait for it.
        if work and (session := runtime.active) is not None:
            session.native.bubble()
        return wait(work, *args, **kwargs)

    return bubble_and_wait


def install() -> None:
    wrap_on_import("torch.distributed.pipelining.schedules", "_wait_batch_p2p", _with_bubble)
