"""A small regression under Lightning. Nothing in it knows of aegis-sdc.

aegis-sdc run -- python lightning_module.py checkpoints
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(folder: str, steps: int = 8, **options: object) -> nn.Module:
    torch.manual_seed(0)
    model = Regression()
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(max_steps=steps, callbacks=[saver], logger=False, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(1024, 64), batch_size=32))
    return model


if __name__ == "__main__":
    train(sys.argv[1])
