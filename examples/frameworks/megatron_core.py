"""A small GPT with Megatron-Core's layers, schedule, DDP and distributed optimizer.

aegis-sdc run -- torchrun --standalone --nproc-per-node 2 megatron_core.py checkpoints
"""

import os
import sys

import torch
from megatron.core import dist_checkpointing, distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_config import TransformerConfig

ROWS, TOKENS = 4, 32


def forward(_batches: None, model: torch.nn.Module) -> tuple[torch.Tensor, object]:
    device = torch.cuda.current_device()
    text = torch.randint(256, (ROWS, TOKENS), device=device)
    positions = torch.arange(TOKENS, device=device).expand(ROWS, -1)
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=device).triu(1)
    losses = model(text, positions, future, labels=text.roll(-1, 1))
    return losses, lambda losses: (losses.mean(), {})


def train(folder: str, steps: int = 8) -> torch.nn.Module:
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1, hidden_size=64, num_attention_heads=2, use_cpu_initialization=True
    )
    config.finalize_model_grads_func = distributed.finalize_model_grads
    gpt = GPTModel(config, get_gpt_layer_local_spec(), 256, TOKENS).to(torch.cuda.current_device())
    sharded = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(config, sharded, gpt)
    adam = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(adam, [model])
    torch.manual_seed(parallel_state.get_data_parallel_rank())
    for step in range(1, steps + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=1,
            seq_length=TOKENS,
            micro_batch_size=ROWS,
        )
        optimizer.step()
        if step % 2 == 0:
            path = os.path.join(folder, f"iter_{step}")
            os.makedirs(path, exist_ok=True)
            dist_checkpointing.save(gpt.sharded_state_dict(), path)
    return gpt


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group()
    parallel_state.initialize_model_parallel()
    train(sys.argv[1])
    torch.distributed.destroy_process_group()
