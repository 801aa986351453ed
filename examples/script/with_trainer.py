"""A Hugging Face trainer as a site."""

import torch
from digits import Net, load
from transformers import Trainer, TrainingArguments

from fedstride.huggingface import Join


class Classifier(Net):
    def forward(self, pixels, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(pixels), labels)}


train, _ = load()
records = [{"pixels": pixels, "labels": label} for pixels, label in train]
arguments = TrainingArguments(
    num_train_epochs=10,  # the job's rounds, or more
    per_device_train_batch_size=32,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    save_strategy="no",
    report_to="none",
)
Trainer(Classifier(), arguments, train_dataset=records, callbacks=[Join()]).train()
