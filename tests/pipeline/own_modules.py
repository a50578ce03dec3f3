"""LightningModules as people write them."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn


def network(outputs=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, outputs))


class Classifier(pl.LightningModule):
    """It learns the class after the right one, which no other loss would teach it."""

    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.f1 = network(), torchmetrics.F1Score("multiclass", num_classes=10, average="macro")

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), (batch[1] + 1) % 10)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), (batch[1] + 1) % 10
        self.f1.update(logits, labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "val_f1": self.f1})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class Denoiser(pl.LightningModule):
    """No forward, a helper that only training uses, its own stepping, dicts for batches and a lower that is better."""

    def __init__(self):
        super().__init__()
        self.net, self.critic, self.automatic_optimization = network(784), network(4), False

    def training_step(self, batch, batch_idx):
        clean = self.net(batch["noisy"])
        loss = F.mse_loss(clean, batch["clean"]) + 0.1 * F.mse_loss(self.critic(clean), self.critic(batch["clean"]))
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        self.log("val/mse", F.mse_loss(self.net(batch["noisy"]), batch["clean"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 3e-3)


class Noisy(pl.LightningDataModule):
    def _loader(self, seed):
        generator = torch.Generator().manual_seed(seed)
        clean = torch.randn(128, 1, generator=generator) * torch.linspace(-1, 1, 784)
        rows = [{"clean": each, "noisy": each + torch.randn(784, generator=generator) / 4} for each in clean]
        return torch.utils.data.DataLoader(rows, 16)

    def train_dataloader(self):
        return self._loader(0)

    def val_dataloader(self):
        return self._loader(1)

    def test_dataloader(self):
        return self._loader(2)


class OnlyTrains(Classifier):
    validation_step = pl.LightningModule.validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Silent(Classifier):
    def validation_step(self, batch, batch_idx):
        self(batch[0])


class TwoNetworks(Denoiser):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.critic(self.net(batch[0])).mean())
