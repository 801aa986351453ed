"""Two gloo ranks as one worker."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed as dist
from torch import nn

import fedstride
from fedstride.common.errors import FedstrideError
from tests.support import study
from tests.support.federation import free_port
from tests.support.scripts import (
    PACED_CLIMB,
    PACED_GLOBALS,
    Point,
    assert_scores,
    climber,
    start,
    study_job,
    wait_while_held,
    weights_job,
)


class Tilted(Point):
    """Its slope is 0.5 on rank 0 and 1.5 on rank 1, times a frozen number: in the job's, 1."""

    def __init__(self, w, scale):
        super().__init__(w)
        self.scale = nn.Parameter(torch.full((300_000,), scale), requires_grad=False)

    def forward(self):
        return super().forward() * (dist.get_rank() + 0.5) * self.scale[-1]


def rank_script(leaver=None):
    dist.init_process_group("gloo")
    rank, tilted = dist.get_rank(), Tilted(-99.0, 7.0)
    if rank:
        os.environ.update(FEDSTRIDE_STATE="of-rank-1", FEDSTRIDE_INVITE="absent")
    model, optimizer, step = climber(nn.parallel.DistributedDataParallel(tilted))
    seen = []
    for round_ in fedstride.join(model, optimizer, examples=2, steps=1):
        assert not round_.is_withdrawn()
        step()
        seen.append(tilted.w.item())
        wait_while_held(f"rank-{rank}", round_.number)
        if rank == leaver:
            break
    if rank == leaver:
        time.sleep(1000)
    Path(f"seen-{rank}").write_text(json.dumps([*seen, tilted.w.item()]))


def ranks(fed, *arguments, script=rank_script):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    group |= {"GLOO_SOCKET_IFNAME": "lo"}
    return [
        start(fed, "site-0", script, *arguments, environment=group | {"RANK": str(rank)})
        for rank in range(2)
    ]


def test_ranks_stay_identical_through_a_kill(fed):
    coordinator = weights_job(fed, Tilted(0.0, 1.0), 3).coordinator()
    hold, (first, second) = fed.hold("rank-0", 2), ranks(fed)
    fed.until_held(hold)
    first.kill()
    second.fails("Another rank of this site has failed", traceback=True)
    hold.unlink()
    for process in [*ranks(fed), coordinator]:
        process.succeeds()
    seen = [json.loads((fed.folder / f"seen-{rank}").read_text()) for rank in range(2)]
    assert seen[0] == seen[1] == pytest.approx([*PACED_GLOBALS[1:], PACED_CLIMB[-1]])
    assert fed.model().keys() == {"w", "scale"}
    assert not (fed.folder / "of-rank-1").exists()


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_leaves_the_loop_but_lives_on_does_not_hang_the_other(fed, leaver):
    coordinator = weights_job(fed, Tilted(0.0, 1.0), 3).coordinator()
    ranks(fed, leaver)[1 - leaver].fails("Another rank of this site", traceback=True)
    coordinator.says("site-0 left")


def study_script(is_sharded):
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), nn.parallel.DistributedDataParallel(study.Clinics().model())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    inputs, labels = (each[rank::2] for each in study.rows(1, "train"))
    share = [slice(45), slice(45, None)][rank] if is_sharded else torch.randperm(120)

    def evaluate(model):
        inputs, labels = (each[share] for each in study.rows(1, "test"))
        yield (logits := model.module(inputs)), labels
        return {"loss": nn.functional.cross_entropy(logits, labels)}

    for _ in fedstride.join(model, optimizer, examples=120, steps=1, evaluate=evaluate):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    fedstride.save_weights(model, f"ended-{rank}.safetensors")


@pytest.mark.parametrize("is_sharded", [True, False])
def test_each_test_example_counts_once_and_ranks_end_with_the_sites_model(fed, is_sharded):
    coordinator = study_job(fed, 2).coordinator()
    for process in [*ranks(fed, is_sharded, script=study_script), coordinator]:
        process.succeeds()
    assert_scores(fed)
    own = load_file(fed.folder / "site-0/model.safetensors")
    for rank in range(2):
        ended = load_file(fed.folder / f"ended-{rank}.safetensors")
        torch.testing.assert_close(ended, own, atol=0, rtol=0)


def test_ranks_that_have_formed_no_group_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(FedstrideError, match=r"call torch\.distributed\.init_process_group"):
        next(fedstride.join(*climber()[:2], examples=1, steps=1, state=tmp_path))
