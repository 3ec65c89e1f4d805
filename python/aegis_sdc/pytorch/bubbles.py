"""Offers the bubbles of `torch.distributed.pipelining`'s schedules to the verifier.

A stage is idle until its first activations arrive, and again until its first gradients do. In its
other waits the data is mostly there already, and a replay would hold up the pipeline.
"""

import weakref
from typing import Any

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.patching import Function, wrap_on_import

_PACKAGE = "torch.distributed.pipelining"

_first_receives: weakref.WeakSet[Any] = weakref.WeakSet()


class _LongWait(list[Any]):
    """Transfers under way, among them a first receive. A schedule may wait for them much later."""


def _noting_first(receives: Function) -> Function:
    def receive(stage: Any, *args: Any, **kwargs: Any) -> Any:
        operations = receives(stage, *args, **kwargs)
        if runtime.active is not None and args[:1] == (0,):
            _first_receives.update(operations)
        return operations

    return receive


def _marking(start_transfers: Function) -> Function:
    def start(operations: Any, *args: Any, **kwargs: Any) -> Any:
        work = start_transfers(operations, *args, **kwargs)
        if type(work) is list and any(one in _first_receives for one in operations):
            return _LongWait(work)
        return work

    return start


def _with_bubble(wait: Function) -> Function:
    def bubble_and_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        # On a GPU, the replay gets onto the stream ahead of the stream's wait for the transfer.
        if isinstance(work, _LongWait) and (session := runtime.active) is not None:
            session.native.bubble()
        return wait(work, *args, **kwargs)

    return bubble_and_wait


def install() -> None:
    for name in ("get_fwd_recv_ops", "get_bwd_recv_ops"):
        wrap_on_import(f"{_PACKAGE}.stage", f"_PipelineStageBase.{name}", _noting_first)
    wrap_on_import(f"{_PACKAGE}.schedules", "_batch_p2p", _marking)
    wrap_on_import(f"{_PACKAGE}.schedules", "_wait_batch_p2p", _with_bubble)
