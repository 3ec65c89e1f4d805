"""Checkpoints under sharding, and around real routing."""

import pytest
import torch.distributed as dist

from recompute_support import LATE, Flip, Stack, coverage, findings, mlp, run
from support import mixtral, same_state, train, watching


@pytest.fixture
def mesh(tmp_path, device):
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh(device, (1,))
    dist.destroy_process_group()


def test_a_fault_in_a_block_whose_weights_fsdp2_frees(out, device, mesh):
    from torch.distributed.fsdp import fully_shard

    model = Stack("non-reentrant", mlp(), mlp()).to(device)
    model.blocks[0][1].register_forward_hook(Flip(2 * LATE))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    with watching(out) as guard:
        run(model, LATE + 4)
    assert findings(guard) == [("corruption", LATE)]


def test_mixture_of_experts_is_checked_quiet_and_unchanged(out, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 4}

    def attempt():
        return train(mixtral(device, **sizes), 4, autocast=None, tokens=8)

    with watching(out) as guard:
        protected = attempt()
    if device == "cpu":
        assert same_state(protected, attempt())
        assert (guard.findings, coverage(guard)["checked"]) == ([], 4)
    assert {verdict for verdict, _ in findings(guard)} <= {"unrepeatable"}
