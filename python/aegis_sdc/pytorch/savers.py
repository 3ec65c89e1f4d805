"""Finds the checkpoints that a program saves through the usual functions."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.checkpoints import Checkpoints, name_of
from aegis_sdc.pytorch.interception import hidden_from_compiler
from aegis_sdc.pytorch.patching import Function, wrap_on_import
from aegis_sdc.signals import suppress_own

_MOST_ITEMS = 256
_DEEPEST = 4


class Save(NamedTuple):
    target: Any
    #: Whether it copies from the device to the host, and waits for the copy.
    waits: bool
    #: Of the ranks that save one checkpoint together, one keeps the record.
    recorded: bool = True
    #: Its file is open, so the last checkpoint at that path is already gone.
    past_return: bool = False


def _model_tensors(value: Any, depth: int = 0) -> list[Any]:
    """A sample of the weights in a model's or an optimizer's state. Other saves have none."""
    if isinstance(value, torch.nn.Module):
        return list(itertools.islice(value.parameters(), 1))
    if depth == _DEEPEST:
        return []
    if isinstance(value, dict):
        if "param_groups" in value and isinstance(state := value.get("state"), dict):
            first = next(iter(state.values()), None)
            return list(first.values()) if isinstance(first, dict) else []
        # `Module.state_dict` marks what it returns.
        marked = hasattr(value, "_metadata")
        items = list(itertools.islice(value.items(), _MOST_ITEMS))
        if found := [v for k, v in items if torch.is_tensor(v) and (marked or _is_weight(k))]:
            return found
        value = [item for _, item in items]
    if isinstance(value, list | tuple):
        for item in value[: _MOST_ITEMS >> 2 * depth]:
            if found := _model_tensors(item, depth + 1):
                return found
    return []


def _is_weight(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] == "weight"


def _on_device(tensors: list[Any]) -> bool:
    return any(getattr(tensor, "is_cuda", False) for tensor in tensors)


def _torch_save(arguments: dict[str, Any]) -> Save | None:
    file = arguments["f"]
    is_path = isinstance(file, str | os.PathLike)
    target = file if is_path else getattr(file, "name", None)
    if not isinstance(target, str | os.PathLike):
        return None
    tensors = _model_tensors(arguments["obj"])
    return Save(target, _on_device(tensors), past_return=not is_path) if tensors else None


def _safetensors(arguments: dict[str, Any]) -> Save | None:
    """By now the tensors have been copied to the host, which leaves the device idle."""
    tensors = next(iter(arguments.values()))
    return Save(arguments["filename"], False) if any(map(_is_weight, tensors)) else None


def _distributed(arguments: dict[str, Any]) -> Save:
    writer = arguments.get("storage_writer")
    target = arguments.get("checkpoint_id") or getattr(writer, "checkpoint_id", None)
    alone = arguments.get("no_dist") or not torch.distributed.is_initialized()
    first = alone or torch.distributed.get_rank(arguments.get("process_group")) == 0
    return Save(target, arguments.get("async_stager") is None, recorded=bool(first))


def _lightning(arguments: dict[str, Any]) -> Save:
    return Save(arguments["path"], _on_device(_model_tensors(arguments["checkpoint"])))


def _megatron(arguments: dict[str, Any]) -> Save:
    waits = not arguments.get("async_sharded_save")
    return Save(arguments["checkpoint_dir"], waits, recorded=torch.distributed.get_rank() == 0)


#: Called once the saver has returned, with its result.
Ending = Callable[[Checkpoints, str, Any], None]


def _ends_on_return(checkpoints: Checkpoints, path: str, _result: Any) -> None:
    checkpoints.release(path)
    checkpoints.complete(path)


def _ends_with_upload(checkpoints: Checkpoints, path: str, result: Any) -> None:
    def uploaded(future: Future[Any]) -> None:
        checkpoints.release(path)
        if not future.cancelled() and future.exception() is None:
            checkpoints.complete(path)

    upload = getattr(result, "upload_completion", result)
    if isinstance(upload, Future):
        upload.add_done_callback(uploaded)
    else:
        checkpoints.release(path)


def _ends_elsewhere(checkpoints: Checkpoints, path: str, _result: Any) -> None:
    checkpoints.release(path)


def _watching(
    describe: Callable[[dict[str, Any]], Save | None], ending: Ending, saver: Function
) -> Function:
    @hidden_from_compiler
    def save(*args: Any, **kwargs: Any) -> Any:
        found = None
        if (session := runtime.active) is not None and session.checkpoints.trainer is not None:
            # A call that cannot be understood is the saver's to accept or refuse.
            with suppress_own(Exception):
                if described := describe(_signature(saver).bind(*args, **kwargs).arguments):
                    path, found = name_of(described.target), described
        if session is None or found is None or not session.checkpoints.is_new(path):
            return saver(*args, **kwargs)
        checkpoints = session.checkpoints
        settles = checkpoints.may_settle(waits_anyway=found.waits)
        if settles:
            checkpoints.settle()
        if settles and not found.past_return:
            checkpoints.stop_if_wrong()
        checkpoints.begin(path, record=found.recorded)
        try:
            result = saver(*args, **kwargs)
        except BaseException:
            checkpoints.release(path)
            raise
        ending(checkpoints, path, result)
        if settles and found.past_return:
            checkpoints.stop_if_wrong()
        return result

    return save


def _meeting_first(save_checkpoint: Function) -> Function:
    """A trainer calls this on every rank, though the first may be the only one to write."""

    @hidden_from_compiler
    def meet_and_save(*args: Any, **kwargs: Any) -> Any:
        session = runtime.active
        if session is not None and session.checkpoints.may_settle(waits_anyway=True):
            session.checkpoints.settle_every_rank()
            session.checkpoints.stop_if_wrong()
        return save_checkpoint(*args, **kwargs)

    return meet_and_save


def _completing(write_config: Function) -> Function:
    """Megatron writes this file last, also when it saves in the background."""

    def write_and_complete(config: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        result = write_config(config, checkpoint_dir, *args, **kwargs)
        if (session := runtime.active) is not None:
            session.checkpoints.complete(name_of(str(checkpoint_dir)))
        return result

    return write_and_complete


_signature = functools.cache(inspect.signature)
_DISTRIBUTED = "torch.distributed.checkpoint.state_dict_saver"
_LIGHTNING = "plugins.io.torch_io"
_MEGATRON = "megatron.core.dist_checkpointing.serialization"
_SAVERS: list[tuple[str, str, Callable[[dict[str, Any]], Save | None], Ending]] = [
    ("torch.serialization", "save", _torch_save, _ends_on_return),
    ("safetensors.torch", "serialize_file", _safetensors, _ends_on_return),
    (_DISTRIBUTED, "save", _distributed, _ends_on_return),
    (_DISTRIBUTED, "async_save", _distributed, _ends_with_upload),
    (
        f"lightning.fabric.{_LIGHTNING}",
        "TorchCheckpointIO.save_checkpoint",
        _lightning,
        _ends_on_return,
    ),
    (
        f"lightning_fabric.{_LIGHTNING}",
        "TorchCheckpointIO.save_checkpoint",
        _lightning,
        _ends_on_return,
    ),
    (_MEGATRON, "save", _megatron, _ends_elsewhere),
]
_TRAINERS = {
    "transformers.trainer": "Trainer._save_checkpoint",
    "lightning.pytorch.trainer.trainer": "Trainer.save_checkpoint",
    "pytorch_lightning.trainer.trainer": "Trainer.save_checkpoint",
}


def install() -> None:
    for module, name in _TRAINERS.items():
        wrap_on_import(module, name, _meeting_first)
    for module, name, describe, ending in _SAVERS:
        wrap_on_import(module, name, functools.partial(_watching, describe, ending))
    wrap_on_import(_MEGATRON, "save_config", _completing)
