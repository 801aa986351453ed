"""Parameters that are frozen or unfrozen while a run goes on."""

import pytest
import torch
from torch import nn

import fedstride
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import BUILT_IN
from tests.support import changing
from tests.support.changing import pair, simulate
from tests.support.reference import STRIDE
from tests.support.scripts import site, weights_job


def trained(fed, rounds, algorithm, toggles, steps=1):
    sections = {"local": {"lr": 1, "steps": steps}, "options": {"toggles": toggles}}
    model = simulate(fed, "Freezing", rounds, len(toggles), algorithm=algorithm, **sections)
    return {name: each.item() for name, each in model.items()}


def joined(fed, described, model, rounds, unfrozen_in, **sections):
    """`a` at the start of each round, and at the end. Each round's one step adds 1."""
    coordinator = weights_job(fed, described, rounds, **sections).coordinator()
    optimizer, seen = torch.optim.SGD(model.parameters(), 1.0), []
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        seen.append(model["a"].item())
        model["a"].requires_grad_(round_.number in unfrozen_in)
        optimizer.zero_grad()
        (-model["a"] - model["b"]).backward()
        optimizer.step()
    coordinator.succeeds()
    return [*seen, model["a"].item()]


def test_momentum_stops_at_the_step_that_freezes(fed):
    # Beta is 0.2. Round 1 ends at 2, and then come (2 + 1) * 1.2 and (3.6 + 1) * 1.2.
    ended = trained(fed, 2, STRIDE | {"momentum": 0.44}, [[3]], steps=2)
    assert ended == pytest.approx({"a": 3.6, "b": 5.52})


def test_what_one_simulated_site_freezes_goes_on_training_at_the_others(fed):
    ended = trained(fed, 3, {"name": "fedavg"}, [[1], []])
    assert ended == {"a": 1.5 + 1 + 1, "b": 4.5}


def test_scaffold_corrects_nothing_that_is_frozen(fed):
    # Round 1 ends at 1.5, with c_i = -1 and -2. Site 1's corrected step is then 2 - 0.5.
    ended = trained(fed, 4, {"name": "scaffold"}, [[1], [2]])
    assert ended == {"a": 1.5 + 1.5 / 2, "b": 6}


def test_scaffold_goes_on_where_only_some_sites_freeze(fed):
    # Site 0 has never trained it, so c = -1 from round 1 on, and site 1 steps by 2 - 1.
    assert trained(fed, 4, {"name": "scaffold"}, [[0], []])["a"] == 1 + 3 * 0.5


def test_a_script_trains_with_momentum_what_was_frozen_when_it_joined(fed):
    model = pair()
    model["a"].requires_grad_(False)
    # From the anchor 0: 1 * 1.8, and then (1.8 + 1) * 1.8. Then it is frozen again.
    seen = joined(fed, pair(), model, 4, (2, 3), algorithm=STRIDE)
    assert seen == pytest.approx([0, 0, 1.8, 5.04, 5.04])


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        *((name, {}) for name in BUILT_IN),
        ("fedavgm", {"algorithm": {"name": "fedavgm", "aggregate": "median"}}),
    ],
)
def test_a_frozen_parameter_stays_where_it_is(fed, name, sections):
    seen = joined(fed, pair(), pair(), 5, (1, 2), **{"algorithm": {"name": name}} | sections)
    assert 0 < seen[1] < seen[2] == seen[3] == seen[4] == seen[5] == fed.model()["a"].item()
    assert fed.model()["b"].item() > seen[2]


def test_the_residuals_of_compression_move_nothing_that_is_frozen(fed):
    sections = {"algorithm": {"name": "fedavgm"}, "transport": {"compression": "int4"}}
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1)), []
    weights_job(fed, model, 5, **sections).coordinator()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        seen.append(model[0].requires_grad_(round_.number < 3).weight.tolist())
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
    assert seen[1] != seen[2] == seen[4] == model[0].weight.tolist()


def test_unfreezing_what_does_not_travel_is_refused_with_the_remedy(fed):
    model = pair()
    model["a"].requires_grad_(False)
    with pytest.raises(FedstrideError, match=r"a was unfrozen.*with it trainable.*save_weights"):
        joined(fed, model, model, 3, (2,))


def test_a_task_that_joins_with_a_parameter_frozen_trains_it_once_it_is_unfrozen(fed):
    weights_job(fed, pair(), 3, local={"lr": 1}, options={"toggles": [[1]]}, algorithm=STRIDE)
    coordinator, fed.task = fed.coordinator(), f"{changing.__file__}:FrozenAtFirst"
    fed.worker("site-0").succeeds()
    coordinator.succeeds()
    assert fed.model()["a"].item() == pytest.approx(5.04)  # as in the script
