"""What pooled scores add to a plain evaluation pass, in time and in memory."""

import statistics
import time
import tracemalloc

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride
from fedstride.common.training.batches import Batches
from fedstride.common.training.evaluation import evaluate
from fedstride.proto import federation_pb2 as pb

CASES = [  # classes (1 for regression), examples, batch size, scores
    (2, 1000, 32, ["auroc", "average_precision", "f1"]),
    (2, 1_000_000, 32, ["auroc", "average_precision", "f1"]),
    (2, 1_000_000, 1024, ["auroc", "average_precision", "f1"]),
    (10, 1_000_000, 32, ["auroc", "f1"]),
    (10, 1_000_000, 1024, ["auroc", "f1"]),
    (100, 1_000_000, 32, ["auroc", "f1"]),
    (1, 1_000_000, 32, ["rmse", "r2"]),
]


class Classifier(fedstride.Task):
    def __init__(self, outputs):
        self.width = outputs

    def model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, self.width))

    def train_data(self, examples):
        return TensorDataset(torch.randn(examples, 64), torch.randint(self.width, [examples]))


class Regression(Classifier):
    def train_data(self, examples):
        return TensorDataset(torch.randn(examples, 64), torch.randn(examples, 1))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def main():
    torch.set_num_threads(1)
    print("| Outputs | Examples | Batch | Plain pass, s | Added | numpy's peak, MB |")
    for outputs, examples, batch_size, names in CASES:
        task = (Classifier if outputs > 1 else Regression)(outputs)
        model, batches = (
            task.model(),
            Batches(task.train_data(examples), batch_size, torch.device("cpu")),
        )

        def seconds(pooled, task=task, model=model, batches=batches):
            began = time.process_time()
            evaluate(task, model, batches.counted(), pooled).add_to(pb.Update())
            return time.process_time() - began

        pairs = [(seconds([]), seconds(names)) for _ in range(3 if examples > 1000 else 30)]
        added = statistics.median(pooled / plain for plain, pooled in pairs) - 1
        tracemalloc.start()
        seconds(names)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        plain = min(plain for plain, _ in pairs)
        print(
            f"| {outputs} | {examples:,} | {batch_size} | {plain:.3g} | {added:.0%} | {peak:.1f} |"
        )


if __name__ == "__main__":
    main()
