"""torchtitan's debug Llama, with checkpoints. Nothing in it knows of aegis-sdc.

From the root of torchtitan's repository, with this file on PYTHONPATH:

aegis-sdc run -- torchrun --standalone --nproc-per-node 8 -m torchtitan.train \\
    --module torchtitan_config --config small_llama
"""

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def small_llama() -> Trainer.Config:
    config = llama3_debugmodel(seq_len=32)
    config.training.steps = 8
    config.debug.seed = 0
    config.checkpointer = CheckpointManager.Config(interval=2, async_mode="async")
    return config
