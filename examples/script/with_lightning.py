"""A Lightning trainer as a site."""

import lightning
import torch
from digits import Net, load
from torch.utils.data import DataLoader

from fedstride.lightning import Join


class Classifier(Net, lightning.LightningModule):
    def training_step(self, batch):
        pixels, labels = batch
        return torch.nn.functional.cross_entropy(self(pixels), labels)

    def validation_step(self, batch):
        pixels, labels = batch
        logits = self(pixels)
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, labels))
        self.log("val_acc", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


train, test = load()
trainer = lightning.Trainer(max_epochs=-1, logger=False, callbacks=[Join()])
trainer.fit(Classifier(), DataLoader(train, batch_size=32, shuffle=True), DataLoader(test, 256))
