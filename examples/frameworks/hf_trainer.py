"""A small Llama under Hugging Face's Trainer. Nothing in it knows of aegis-sdc.

aegis-sdc run -- python hf_trainer.py checkpoints
"""

import sys

import torch
import transformers


def train(folder: str, steps: int = 8, **options: object) -> torch.nn.Module:
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    text = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 32))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=2, report_to=[], **options
    )
    transformers.Trainer(model, arguments, train_dataset=text).train()
    return model


if __name__ == "__main__":
    train(sys.argv[1])
