"""Users' own loops, and the federations that they join."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import fedstride
from fedstride.common.training.batches import Batches
from fedstride.common.training.loading import seed_everything
from tests.support import study
from tests.support.reference import averaged, pace
from tests.support.tasks import Net

CPU = torch.device("cpu")


def weights_job(fed, model, rounds, count=1, *, save=fedstride.save_weights, **sections):
    save(model, fed.folder / "initial.safetensors")
    fed.job("Net", rounds, count, **sections)
    _, *rest = (fed.folder / "job.toml").read_text().splitlines()
    (fed.folder / "job.toml").write_text("\n".join(['weights = "initial.safetensors"', *rest]))
    return fed


def study_job(fed, rounds, local="personal = '1.*'"):
    """One site with pooled scores and, if it trains, a baseline and fine-tuning."""
    fedstride.save_weights(study.Clinics().model(), fed.folder / "initial.safetensors")
    local = f"{local}\nbaseline = true\nfinetune = 1" if rounds else ""
    (fed.folder / "job.toml").write_text(
        f"weights = 'initial.safetensors'\nrounds = {rounds}\nworkers.count = 1\n"
        f"scores = ['auroc', 'average_precision', 'f1', 'brier']\n[local]\n{local}"
    )
    return fed


def assert_scores(fed, files=(("finetuned", "model"), ("alone", "alone"))):
    """Compares a `study_job`'s scores with scikit-learn's, on the site's files and study rows 1."""
    from sklearn.metrics import log_loss

    scores = json.loads((fed.state / "scores.json").read_text())
    assert scores["by_site"]["site-0"]["examples"] == 120
    for kind, name in files:
        found = study.predictions([fed.folder / f"site-0/{name}.safetensors"], [1])
        expected = study.by_sklearn(*found) | {"loss": log_loss(*found)}
        assert {name: scores[kind][name] for name in expected} == pytest.approx(expected, abs=1e-3)
    return scores


def site(fed, name="site-0"):
    """The options that make `join` this site."""
    if not (invitation := fed.folder / f"{name}.invite").exists():
        fed.invite(name)
    return {"state": fed.folder / name, "invite": invitation}


def start(fed, name, function, *arguments, environment=None):
    """`function` as a script of its own, which finds its options in the environment."""
    options = {f"FEDSTRIDE_{key.upper()}": str(path) for key, path in site(fed, name).items()}
    setup = partial(_as_script, function, arguments)
    return fed.command("script", setup=setup, environment=options | (environment or {}))


def _as_script(function, arguments):
    torch.set_num_threads(1)
    function(*arguments)
    sys.exit()


def wait_while_held(name, number):
    """For `Federation.hold`."""
    if (hold := Path(f"hold-{name}-{number}")).exists():
        hold.write_text("reached")
    while hold.exists():
        time.sleep(0.01)


def net_script(index):
    """What the Net task does at this site, as a loop."""
    task, place = Net(), fedstride.Site(f"site-{index}", None, index, 2)
    model = task.model()
    optimizer = task.optimizer(list(model.parameters()), 0.05)
    seed_everything(0, "data", index)
    train = Batches(task.train_data(place), 32, CPU, shuffle=True, no_lone_example=True)
    for round_ in fedstride.join(model, optimizer, examples=train.examples, steps=len(train)):
        seed_everything(0, "train", round_.number, index)
        assert torch.initial_seed() == round_.seed
        optimizer.state.clear()
        for batch in train:
            optimizer.zero_grad()
            loss = task.loss(model, batch)
            loss.backward()
            optimizer.step()
            round_.report(loss, len(batch[0]))
            wait_while_held(round_.site.name, round_.number)
    fedstride.save_weights(model, f"ended-{index}.safetensors")


class Point(nn.Module):
    """Each step of SGD at the rate 1 adds 1 to w."""

    def __init__(self, w=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([w], dtype=torch.float64))

    def forward(self):
        return -self.w.sum()


def climber(model=None):
    """A model, its optimiser, and a function that takes one step."""
    model = model or Point(-99.0)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def step():
        optimizer.zero_grad()
        (loss := model()).backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def climb(fed, **options):
    """One step a round, in this process. Returns w at the start of each, and then at the end."""
    model, optimizer, step = climber()
    seen = []
    for _ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed), **options):
        seen.append(model.w.item())
        step()
    return [*seen, model.w.item()]


# Under `stride`, w becomes (w + 1) + 0.8 * (w + 1 - the w before): 1, 2 + 0.8 * 2, 4.6 + 0.8 * 3.6.
CLIMB = [0, 1, 3.6, 7.48]
# Under the default, the momenta are 1/5 and 1/3. The moves line up, so the alignment rises to 0.4,
# which lifts round 3's pace 3/7 of the way to 1.
_SECOND = (0.5 + pace(2)) * 1.2
_STEPPED = _SECOND + pace(3) + (1 - pace(3)) * 3 / 7
PACED_GLOBALS = [0.5, _SECOND, _STEPPED + (_STEPPED - 0.5) / 3]
PACED_CLIMB = [0, *PACED_GLOBALS[:2], averaged(PACED_GLOBALS)]
