"""State folders that the release made go on under this code, with nothing lost."""

import json
import shutil
import signal
from dataclasses import asdict

import pytest
from safetensors.torch import save_file

from fedstride.common.privacy.accounting import Ledger
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.run.store import RunStore
from fedstride.worker import loop
from tests.support import points
from tests.support.faults import die, override
from tests.support.reference import STRIDE
from tests.support.scripts import CLIMB, Point, weights_job
from tests.upgrade import released
from tests.upgrade.jobs import named_job, outcome, tensors
from tests.upgrade.released import Upgrading

SITES = ["site-0", "site-1", "site-2"]
AVERAGED = "fedyogi, capped, averaged"
AMID_ROUND_3, AFTER_ROUND_3 = released.before_commit(3), released.before_metrics(3)


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def identities(fed):
    paths = [fed.state / "authority.json", *fed.folder.glob("site-*/identity.json")]
    paths += fed.state.glob("workers/*/identity.json")
    assert len(paths) == 1 + fed.count
    if (fed.state / "sites.json").exists():
        keys = read(fed.state / "sites.json")["sites"]
    else:
        keys = list(map(asdict, Sites(CoordinatorFolder(fed.state)).entries))
    return keys, {path: path.read_bytes() for path in paths}


def interrupt(fed, stop=AMID_ROUND_3):
    doomed = fed.coordinator(stop=stop)
    fed.workers()
    assert doomed.wait() == -signal.SIGKILL, doomed.stderr
    fed.upgrade()
    assert read(fed.state / "fedstride.json")["format"] == 1


def resume(fed, *arguments):
    before, coordinator = identities(fed), fed.coordinator(*arguments)
    for process in (coordinator, *map(fed.rejoining, SITES[: fed.count])):
        assert "damaged" not in process.succeeds().stderr
    assert identities(fed) == before
    return coordinator


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("stride", AFTER_ROUND_3),
        ("stride, int4, sampled", AMID_ROUND_3),
        ("stride, masks", AMID_ROUND_3),
        ("fedavgm, int8", AFTER_ROUND_3),
        ("scaffold, sampled", AMID_ROUND_3),
    ],
)
def test_a_coordinator_and_its_workers_resume(fed, calm, name, stop):
    interrupt(named_job(fed, name), stop)
    finished = fed.lines()
    resume(fed)
    assert outcome(fed) == outcome(calm(name))
    assert fed.lines()[: len(finished)] == finished != []


@pytest.mark.parametrize(
    ("name", "per_round"), [("stride-plus", 3), ("stride-plus, masks, sampled", 2), ("default", 3)]
)
def test_a_run_whose_algorithm_has_changed_keeps_its_rounds_and_ends(fed, name, per_round):
    interrupt(named_job(fed, name))
    finished = fed.lines()
    warning = "from round 3 on, algorithm.name is 'stride-plus', not 'stride'"
    assert (warning in resume(fed).stderr) == (name == "default")
    lines = fed.lines()
    assert lines[: len(finished)] == finished != []
    assert [(len(line["workers"]), line["rejected"]) for line in lines] == [(per_round, {})] * 5
    assert (fed.status().state, fed.status().model) == ("done", 5)


@pytest.mark.parametrize(
    ("command", "name"),
    [("run", "fedacg"), ("simulate", "stride, int4, sampled"), ("simulate", "scaffold, sampled")],
)
def test_a_run_on_one_host_resumes(fed, calm, command, name):
    start = getattr(named_job(fed, name), command)
    assert start(stop=released.before_commit(4)).wait() == -signal.SIGKILL
    fed.upgrade()
    assert "resuming after round 3" in start().succeeds().stderr
    assert outcome(fed) == outcome(calm(name))


def test_kills_during_the_migration_lose_nothing(fed, calm):
    interrupt(named_job(fed, "fedavgm, int8"), AFTER_ROUND_3)
    before = identities(fed)
    for kill in (
        die(points.amid_replacing, "fedstride.json"),
        die(points.amid_replacing, "sites.db"),
        die(points.before_first_commit),
        die(points.amid_replacing, "run.json"),
        die(points.before_metrics, 3),
    ):
        assert "model" not in read(fed.state / "run.json")  # which only the present format has
        assert fed.coordinator(setup=kill).wait() == -signal.SIGKILL
    assert "model" in read(fed.state / "run.json")
    assert identities(fed) == before and not (fed.state / "sites.json").exists()
    fed.rejoining("site-0", setup=die(points.amid_replacing, "fedstride.json")).wait()
    resume(fed)
    assert outcome(fed) == outcome(calm("fedavgm, int8"))


def test_the_ledger_per_site_goes_on_and_a_noised_mean_is_not_drawn_twice(fed):
    interrupt(fed.job("Flat", 4, 2, privacy={"per_site.epsilon": 8}, algorithm={"name": "fedavg"}))
    old = read(fed.state / "run.json")
    [(mechanism, times)] = Ledger.model_validate(old["ledger"]).uses
    assert times == 3
    resume(fed)
    state = RunStore(CoordinatorFolder(fed.state)).read()
    assert state.model.checkpoints[-2].blob.digest == old["release"]["digest"]
    assert dict(state.privacy.ledger.uses)[mechanism] >= 3
    assert sum(times for _, times in state.privacy.ledger.uses) == len(fed.lines()) == 4
    assert fed.lines()[2]["epsilon"] < fed.lines()[3]["epsilon"] <= 8


def charges(ledger):
    return dict(Ledger.model_validate(ledger).uses)


@pytest.mark.parametrize("stop", [AMID_ROUND_3, AFTER_ROUND_3])
def test_a_sites_ledger_per_example_goes_on_and_each_round_is_paid_for_once(fed, stop):
    interrupt(fed.job("Flat", 4, 2, privacy={"per_example.epsilon": 2}), stop)
    paths = [fed.folder / name / "budget.json" for name in SITES[:2]]
    earlier = [read(path) for path in paths]
    resume(fed)
    assert len(fed.lines()) == 4
    for old, new in zip(earlier, map(read, paths), strict=True):
        [(mechanism, times)] = charges(old["total"]).items()
        assert times == 3 <= charges(new["total"])[mechanism]
        assert sum(charges(new["total"]).values()) == 4
        assert new["runs"] == dict.fromkeys(old["runs"], new["total"])


def test_simulated_sites_keep_their_ledgers(fed):
    fed.job("Flat", 4, 2, privacy={"per_example.epsilon": 2})
    assert fed.simulate(stop=AFTER_ROUND_3).wait() == -signal.SIGKILL
    fed.upgrade()
    fed.simulate().succeeds()
    fed.simulate("--set=rounds=5").fails("privacy budget")
    assert len(fed.lines()) == 4


def copy_finished(fed, calm, name):
    shutil.copytree(calm(name).state, named_job(fed, name).state)
    return fed


def test_a_finished_run_whose_algorithm_has_changed_stays_finished_and_can_be_extended(fed, calm):
    copy_finished(fed, calm, "stride-plus").upgrade()
    fed.run().succeeds()
    assert outcome(fed) == outcome(calm("stride-plus"))
    fed.run("--set=rounds=6").succeeds()
    assert fed.lines()[:-1] == calm("stride-plus").lines()
    assert fed.lines()[-1]["workers"] == SITES


def test_a_finished_run_stays_finished_and_can_be_extended(fed, calm, tmp_path):
    finished = copy_finished(fed, calm, AVERAGED)
    with Upgrading(tmp_path / "longer", finished.release) as longer:
        copy_finished(longer, calm, AVERAGED).run("--set=rounds=7").succeeds()
    finished.upgrade()
    before = identities(finished)
    finished.run().succeeds()
    assert outcome(finished) == outcome(calm(AVERAGED))
    finished.run("--set=rounds=7").succeeds()
    assert outcome(finished) == outcome(longer)
    assert identities(finished) == before


def test_status_report_and_export_read_a_folder_and_leave_it_as_it_is(fed, calm):
    finished = copy_finished(fed, calm, "stride-plus")
    kept = ["2", "best", "last"]
    for which in kept:
        finished.admin("export", which, "--out", f"old-{which}").succeeds()
    old = json.loads(finished.admin("status", "--json").succeeds().stdout)
    finished.upgrade()
    before = contents(finished.state)
    new = json.loads(finished.admin("status", "--json").succeeds().stdout)
    assert new.keys() >= old.keys()
    assert (new["state"], new["round"]) == (old["state"], old["round"]) == ("done", 5)
    assert "site-2" in finished.admin("status").succeeds().stdout
    finished.command("report", finished.state, "--out", "page.html").succeeds()
    assert "site-2" in (finished.folder / "page.html").read_text()
    for which in kept:
        finished.admin("export", which, "--out", "new").succeeds()
        assert tensors(finished.folder / "new") == tensors(finished.folder / f"old-{which}")
    assert contents(finished.state) == before


def test_a_rollback_leads_where_it_did(fed, calm, tmp_path):
    finished = copy_finished(fed, calm, AVERAGED)
    with Upgrading(tmp_path / "old", finished.release) as old:
        copy_finished(old, calm, AVERAGED)
        finished.upgrade()
        for each in (old, finished):
            each.admin("rollback", "3").succeeds()
            assert len(each.lines()) == 3
            each.run().succeeds()
    assert outcome(finished) == outcome(old)


SCRIPT = """
import sys

import fedstride
import torch

model = torch.nn.ParameterDict({"w": torch.tensor([-99.0], dtype=torch.float64)})
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for _ in fedstride.join(model, optimizer, examples=1, steps=1):
    optimizer.zero_grad()
    (-model["w"].sum()).backward()
    optimizer.step()
print(model["w"].item())
sys.exit()
"""


@pytest.fixture
def script(fed):
    (fed.folder / "script.py").write_text(SCRIPT)
    weights_job(
        fed,
        Point(),
        3,
        algorithm=STRIDE,
        save=lambda model, path: save_file(model.state_dict(), path),
    )
    fed.invite("site-0")
    return fed.folder / "script.py"


def test_a_joined_script_resumes(fed, script):
    doomed = fed.coordinator(stop=AMID_ROUND_3)
    fed.script(script)
    assert doomed.wait() == -signal.SIGKILL
    fed.upgrade()
    coordinator = fed.coordinator()
    assert float(fed.script(script).succeeds().stdout) == pytest.approx(CLIMB[3])
    coordinator.succeeds()


def test_a_joined_script_still_finds_its_final_model(fed, script):
    for process in (fed.coordinator(), fed.script(script)):
        process.succeeds()
    fed.upgrade()
    again = fed.script(script, setups=[override(loop, "DEFAULT_LEASE", 0.01)]).succeeds()
    assert float(again.stdout) == fed.model()["w"].item() == pytest.approx(CLIMB[3])
