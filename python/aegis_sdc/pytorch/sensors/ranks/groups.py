"""Where a parameter's replicas may be. A wrong guess costs coverage, and never gives a finding."""

import sys
from typing import Any

import torch
import torch.distributed as dist


def data_parallel_ranks(*, expert: bool = False) -> list[int] | None:
    """Megatron's group, if the program has set that up."""
    state: Any = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return None
    if expert:
        return dist.get_process_group_ranks(state.get_expert_data_parallel_group())
    return dist.get_process_group_ranks(state.get_data_parallel_group(with_context_parallel=True))


def ddp_ranks(module: torch.nn.Module) -> list[int] | None:
    if not isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return None
    return dist.get_process_group_ranks(module.process_group)


def layout_of(parameter: torch.Tensor) -> tuple[Any, tuple[bool, ...]] | None:
    """A DTensor's mesh, and along which of its dimensions it is replicated."""
    if type(parameter).__name__ != "DTensor":
        return None
    tensor: Any = parameter
    return tensor.device_mesh, tuple(place.is_replicate() for place in tensor.placements)


def mesh_ranks(mesh: Any, replicated: tuple[bool, ...]) -> list[int] | None:
    """The ranks that hold this rank's part. None if any others must be outside the mesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    parts = [mesh.mesh.tolist()]
    for index, whole in zip(coordinate, replicated, strict=True):
        parts = [item for part in parts for item in (part if whole else [part[index]])]
    return parts if len(parts) > 1 or mesh.size() == dist.get_world_size() else None
