"""A small GPT from Megatron-Core's own layers. Nothing in it knows of aegis-sdc.

aegis-sdc run -- torchrun --standalone --nproc-per-node 1 megatron_core.py checkpoints
"""

import os
import sys

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.transformer_config import TransformerConfig

TOKENS = 32


def train(folder: str, steps: int = 8) -> torch.nn.Module:
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    device = torch.cuda.current_device()
    config = TransformerConfig(
        num_layers=1, hidden_size=64, num_attention_heads=2, use_cpu_initialization=True
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), 256, TOKENS).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    positions = torch.arange(TOKENS, device=device).expand(4, -1)
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=device).triu(1)
    for step in range(1, steps + 1):
        text = torch.randint(256, (4, TOKENS), device=device)
        optimizer.zero_grad()
        model(text, positions, future, labels=text.roll(-1, 1)).mean().backward()
        optimizer.step()
        if step % 2 == 0:
            path = os.path.join(folder, f"iter_{step}")
            os.makedirs(path, exist_ok=True)
            dist_checkpointing.save(model.sharded_state_dict(), path)
    return model


if __name__ == "__main__":
    torch.distributed.init_process_group()
    parallel_state.initialize_model_parallel()
    train(sys.argv[1])
    torch.distributed.destroy_process_group()
