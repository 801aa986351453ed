"""The tasks that the tests' federations train."""

import random
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import fedstride


class Bowl(fedstride.Task):
    """Site i pulls w towards (i + 1, -2i, 1/2) with curvature i + 1, whatever the batch."""

    def __init__(self, sizes=(4,) * 8, dtype="float64", width=3):
        self.sizes, self.dtype, self.width = sizes, getattr(torch, dtype), width

    def model(self):
        return nn.ParameterDict({"w": torch.ones(self.width, dtype=self.dtype)})

    def train_data(self, site):
        self.site = site
        return TensorDataset(torch.full((self.sizes[site.index],), site.index))

    def loss(self, model, batch):
        index = int(batch[0][0])
        target = torch.tensor([index + 1, -2 * index, 0.5], dtype=self.dtype)
        return (index + 1) / 2 * (model["w"][:3] - target).square().sum()


class TestedBowl(Bowl):
    def test_data(self, site):
        return TensorDataset(torch.full((site.index + 1,), site.index))


class ScoredBowl(TestedBowl):
    def holdout_data(self):
        return TensorDataset(torch.zeros(2, dtype=torch.long))


class Slope(fedstride.Task):
    """A constant gradient of -1, so each step adds exactly the learning rate."""

    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)

    def model(self):
        return nn.ParameterDict({"w": torch.full((1,), 8.0, dtype=self.dtype)})

    def train_data(self, site):
        return TensorDataset(torch.zeros(1))

    def loss(self, model, batch):
        return -model["w"].sum()


class Net(fedstride.Task):
    """BatchNorm, dropout, shuffling and every generator: all that could make a rerun differ."""

    def __init__(self, sizes=(33, 20, 50, 9, 12), ballast=0, hidden=8):
        self.sizes, self.ballast, self.hidden = sizes, ballast, hidden

    def model(self):
        width = self.hidden
        model = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3)
        )
        model.ballast = nn.Parameter(torch.randn(self.ballast))
        return model

    def optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.3, weight_decay=1e-3)

    def loss(self, model, batch):
        scale = 1 + (random.random() + np.random.rand()) / 10
        return scale * super().loss(model, batch) + 1e-7 * model.ballast.square().sum()

    def points(self, count, shift=0):
        inputs = torch.randn(count, 4) + shift / 2
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    def train_data(self, site):
        self.site = site
        return self.points(self.sizes[site.index], site.index)

    def test_data(self, site):
        return self.points(5, site.index)

    def holdout_data(self):
        return self.points(20)


class Held(Net):
    """Waits in its nth round of training while the file hold-SITE or hold-SITE-n exists."""

    trained = 0

    def optimizer(self, parameters, lr):
        self.trained += 1
        with Path(f"trainings-{self.site.name}").open("a") as tally:
            tally.write("x")
        return super().optimizer(parameters, lr)

    def loss(self, model, batch):
        if model.training:
            self.wait()
        return super().loss(model, batch)

    def wait(self):
        for hold in (Path(f"hold-{self.site.name}"), Path(f"hold-{self.site.name}-{self.trained}")):
            with suppress(FileNotFoundError), hold.open("r+") as file:
                file.write("reached")
            while hold.exists():
                time.sleep(0.01)


class Endless(Bowl):
    """Site 0 has an epoch that never ends."""

    def train_data(self, site):
        return DataLoader(range(10**9), 1) if site.index == 0 else super().train_data(site)

    def loss(self, model, batch):
        return model["w"].square().sum()


class Loaded(Held):
    """Dict batches, from DataLoader processes that are forked, persist and draw random numbers."""

    def train_data(self, site):
        records = Records(super().train_data(site))
        generator = torch.Generator().manual_seed(1)
        records.unpicklable = lambda: None
        return DataLoader(
            records, 8, shuffle=True, num_workers=2, persistent_workers=True, generator=generator
        )

    def loss(self, model, batch):
        return super().loss(model, (batch["x"], batch["y"]) if isinstance(batch, dict) else batch)


class Records(Dataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        inputs, label = self.pairs[index]
        return {"x": inputs + torch.randn(4) / 10, "y": label, "note": "text"}


class Menagerie(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decode.weight = self.encode.weight
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Parameter(torch.randn(4) + time.time() % 1, requires_grad=False)
        self.unused = nn.Parameter(torch.tensor([0.1, -0.0, 1e-42, 3e38]))
        self.unused_bf16 = nn.Parameter(torch.tensor([0.1, -0.0], dtype=torch.bfloat16))
        self.scalar = nn.Parameter(torch.tensor(1.0))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.transposed = nn.Parameter(torch.randn(4, 3).t())
        self.masked = nn.Parameter(torch.tensor([0.0, 0.5, 0.1, -torch.inf]))
        for dtype in ("float64", "bfloat16", "float16", "complex64"):
            setattr(self, f"in_{dtype}", nn.Parameter(torch.ones(3, dtype=getattr(torch, dtype))))
        for name, buffer in {
            "mask": torch.full((3, 3), -torch.inf).triu(1),
            "mask_fp16": torch.tensor([-torch.inf, torch.nan, 0.1], dtype=torch.float16),
            "mask_bf16": torch.tensor([torch.inf, torch.nan, 0.1], dtype=torch.bfloat16),
            "lowest": torch.tensor(torch.inf),
            "seen": torch.zeros(3, dtype=torch.bool),
            "large": torch.tensor([2**62 + 1, -5]),
            "small": torch.tensor([1, 2, 3], dtype=torch.uint8),
            "unsigned": torch.tensor([7], dtype=torch.uint16),
            "eighth": torch.tensor([0.5, -1.75]).to(torch.float8_e4m3fn),
            "strided": torch.arange(10.0)[::5][:1],
            "calls": torch.tensor(0, dtype=torch.int32),
        }.items():
            self.register_buffer(name, buffer)

    def forward(self, inputs, index):
        self.calls = self.calls + 1  # replaced, not changed in place
        self.seen[index] = True
        self.lowest = self.lowest.clamp(max=float(index))
        hidden = self.decode(self.norm(self.encode(inputs))) * self.scalar + self.frozen
        extras = (self.in_float64, self.in_bfloat16, self.in_float16, self.in_complex64)
        outputs = (hidden + self.masked).softmax(1) @ self.transposed.t()
        return outputs.square().mean() + sum(each.abs().float().sum() for each in extras)


UNTOUCHED = {"frozen", "unused", "unused_bf16", "nothing", "mask", "mask_fp16", "mask_bf16"}
UNTOUCHED |= {"large", "small", "unsigned", "eighth", "strided"}


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


class Zoo(Net):
    def model(self):
        return Menagerie()

    def optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, lr)

    def loss(self, model, batch):
        return model(batch[0], self.site.index)

    def test_data(self, site):
        return None

    def holdout_data(self):
        return None


class FiniteZoo(Zoo):
    def model(self):
        model = super().model()
        model.lowest.fill_(9)
        return model


class Streamed(Net):
    """Batches that cannot be joined: the last is of one example, and all its labels are ignored."""

    def train_data(self, site):
        return Stream(super().train_data(site))


class Stream(IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs
        pairs.tensors[1][-1] = -100

    def __len__(self):
        return len(self.pairs)

    def __iter__(self):
        return iter(self.pairs)


class Wider(Net):
    def __init__(self):
        super().__init__(hidden=9)


class Broken(Net):
    def loss(self, model, batch):
        if model.training and self.site.index == 1:
            raise FileNotFoundError(2, "No such file or directory", "patient-4711.png")
        return super().loss(model, batch)


class Spoiled(Bowl):
    """From its second round on, site 0 spoils its model in the way named."""

    def __init__(self, how):
        super().__init__()
        self.how, self.steps = how, 0

    def model(self):
        model = super().model()
        model.register_buffer("b", torch.zeros(2))
        model.still = nn.Parameter(torch.zeros(2), requires_grad=False)
        return model

    def loss(self, model, batch):
        self.steps += 1
        if self.how == "frozen":
            model.still.data += 1
        elif self.site.index == 0 and self.steps > 1:
            model.b = {
                "nan": torch.tensor([0, torch.nan]),
                "infinity": torch.tensor([torch.inf, 0]),
                "shape": torch.zeros(3),
                "dtype": torch.zeros(2, dtype=torch.float64),
            }[self.how]
        return super().loss(model, batch)


class Line(fedstride.Task):
    """One number w, from 0. Site i's loss is (w - targets[i]) ** 2 / 2."""

    def __init__(self, targets=(4, 8), sizes=None):
        self.targets, self.sizes = targets, sizes or [1] * len(targets)

    def model(self):
        return nn.ParameterDict({"w": torch.zeros(1, dtype=torch.float64)})

    def train_data(self, site):
        return TensorDataset(torch.full((self.sizes[site.index],), float(self.targets[site.index])))

    def loss(self, model, batch):
        return (model["w"] - batch[0]).square().mean() / 2


class SavedBowl(Bowl):
    def save(self, model, folder):
        (folder / "w.txt").write_text(str(model.state_dict()["w"].tolist()))


class Flat(fedstride.Task):
    """Every example's gradient is `slope` in each of `width` weights, wherever they are."""

    def __init__(self, width=20_000, slope=0.0, examples=10):
        self.width, self.slope, self.examples = width, slope, examples

    def model(self):
        model = nn.Linear(self.width, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def train_data(self, site):
        return TensorDataset(torch.full((self.examples, self.width), float(self.slope)))

    def test_data(self, site):
        return self.train_data(site)

    def loss(self, model, batch):
        return model(batch[0]).mean()


class Counting(Flat):
    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(1))
        return model

    def loss(self, model, batch):
        model.seen += len(batch[0])
        return super().loss(model, batch)


class SignStep(fedstride.Algorithm):
    """Workers add their last round's number to each step; the coordinator takes a signed step."""

    keeps = ("count",)

    def __init__(self, size):
        self.size = size

    def after_step(self, local):
        local.parameters[0] -= local.memory[0] * local.numbers["push"] if local.memory else 0

    def finish(self, local):
        return [torch.full_like(local.parameters[0], local.number)]

    def combine(self, block):
        block.kept["count"] += 1
        return block.start + self.size * block.kept["count"] * np.sign(block.mean - block.start)

    def conclude(self, closing):
        self.numbers["push"] = 100.0
