"""No damage to a state folder goes unnoticed, or destroys anything."""

import json
import shutil

import pytest
from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Guarantee
from fedstride.common.privacy.accounting import Mechanism
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.status import read_status
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.opened_sums import OpenedSums
from fedstride.worker.privacy.policy import Budget
from tests.support import points
from tests.support.faults import die
from tests.support.federation import Federation
from tests.support.scripts import Point, climb, weights_job


class Spent(BaseModel, extra="forbid"):
    rounds: int = 0


def test_every_flipped_bit_cut_and_edit_of_a_record_is_refused(tmp_path):
    path = tmp_path / "record.json"
    files.write_record(path, Spent(rounds=6))
    assert files.read_record(path, Spent).rounds == 6
    good = path.read_bytes()
    number = int.from_bytes(good, "big")
    flipped = [(number ^ 1 << bit).to_bytes(len(good), "big") for bit in range(8 * len(good))]
    edited = json.dumps(json.loads(good) | {"rounds": 2}, sort_keys=True).encode()
    for content in [*flipped, *(good[:size] for size in range(len(good))), edited]:
        path.write_bytes(content)
        with pytest.raises(FedstrideError, match=r"record\.json is damaged"):
            files.read_record(path, Spent)


def test_a_record_of_format_1_has_no_digest_and_opens(tmp_path):
    (tmp_path / "record.json").write_text('{"rounds":6}')
    assert files.read_record(tmp_path / "record.json", Spent).rounds == 6


def test_only_the_process_that_locks_a_folder_moves_it_to_format_2(tmp_path):
    marker, state = tmp_path / "fedstride.json", CoordinatorFolder(tmp_path)
    marker.write_text(released := '{"role":"coordinator","format":1}')
    assert read_status(state).state == "stopped"
    assert (list(tmp_path.iterdir()), marker.read_text()) == ([marker], released)
    with state.locked():
        assert json.loads(marker.read_text())["format"] == 2


def lose(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def tear(path):
    for each in path.iterdir() if path.is_dir() else [path]:
        each.write_bytes(each.read_bytes()[: each.stat().st_size // 2])


def alter(path):
    for each in path.iterdir() if path.is_dir() else [path]:
        content = bytearray(each.read_bytes() or b"0")
        # Most of a small database is unused.
        content[content.index(b"site-0") if each.suffix == ".db" else len(content) // 2] ^= 1
        each.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spend(state, update):
    cost = Mechanism(rate=0.01, noise=5.0), 1
    return Budget(state.budget, None).spend("run", Guarantee(epsilon=9), cost, update)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A round of `run`, whose one site has also spent privacy and opened a sum."""
    with Federation(tmp_path_factory.mktemp("finished")) as federation:
        federation.job("Bowl", 1, 1).run().succeeds()
    site = WorkerFolder(federation.state / SITE)
    assert spend(site, "an update")
    OpenedSums(site.openings).record(["round 1", "round 2"], {0, 1})
    (site.update / "key.digest.report").write_bytes(b"left by a crash")
    return federation.state


@pytest.fixture
def extended(fed, finished):
    shutil.copytree(finished, fed.state)
    return fed.job("Bowl", 2, 1)


SITE = "workers/site-0"
DAMAGE = pytest.mark.parametrize("damage", [lose, tear, alter])
IRREPLACEABLE = ["fedstride.json", "authority.json", "sites.db"] + [
    f"{SITE}/{name}" for name in ("fedstride.json", "identity.json", "budget.json", "openings")
]
REBUILT = ["address.json", "status.json", "lock", "edit.lock"] + [
    f"{SITE}/{name}" for name in ("globals", "update", "done", "lock", "edit.lock")
]


@DAMAGE
@pytest.mark.parametrize("name", IRREPLACEABLE)
def test_a_file_that_cannot_be_rebuilt_is_named_and_nothing_changes(extended, name, damage):
    damage(path := extended.state / name)
    before = contents(path.parent)
    if name.startswith(SITE):
        process = extended.command("worker", "--task", extended.task, "--state", path.parent)
    else:
        process = extended.coordinator()
    process.fails(f"{path} is {'missing' if damage is lose else 'damaged'}")
    assert len(process.stderr.splitlines()) == 1
    assert contents(path.parent) == before


@DAMAGE
def test_the_other_files_are_rebuilt(extended, damage):
    kept = {name: (extended.state / name).read_bytes() for name in IRREPLACEABLE}
    for name in REBUILT:
        damage(extended.state / name)
    assert "does without" not in extended.run().succeeds().stderr  # the anchor is sent again
    assert (extended.status().state, len(extended.lines())) == ("done", 2)
    assert kept == {name: (extended.state / name).read_bytes() for name in IRREPLACEABLE}


@pytest.mark.parametrize("name", ["authority.json", "sites.json", f"{SITE}/identity.json"])
def test_a_loss_from_a_folder_of_format_1_is_named_too(extended, name):
    for folder, role in ((extended.state, "coordinator"), (extended.state / SITE, "worker")):
        (folder / "fedstride.json").write_text(json.dumps({"role": role, "format": 1}))
    lose(extended.state / "sites.db")
    (extended.state / "sites.json").write_text('{"sites": []}')
    lose(extended.state / name)
    extended.run().fails(f"{name} is missing")
    assert not (extended.state / name).exists()


@pytest.mark.parametrize("name", ["authority.json", "sites.db"])
def test_no_other_command_replaces_a_lost_file(extended, name):
    lose(extended.state / name)
    extended.admin("invite", "new").fails(f"{name} is missing")
    extended.coordinator("--state", "new", "--sites-from", extended.state).fails("is missing")
    assert not (extended.state / name).exists()


def test_a_loss_under_a_running_worker_gives_nothing_back(extended):
    site = WorkerFolder(extended.state / SITE)
    lose(site.budget), lose(site.openings)
    with pytest.raises(FedstrideError, match=r"budget\.json is missing"):
        spend(site, "another update")
    with pytest.raises(FedstrideError, match="openings is missing"):
        OpenedSums(site.openings).record(["round 1"], {0, 2})


def test_an_owner_with_no_backup_can_accept_a_loss(extended):
    site = WorkerFolder(extended.state / SITE)
    lose(site.identity)
    budget = site.budget.read_bytes()
    (site.path / "fedstride.json").write_text('{"role": "worker", "format": 2}')
    extended.run().succeeds()
    assert site.budget.read_bytes() == budget


def test_a_simulation_that_has_lost_its_sign_is_still_one(fed):
    fed.job("Bowl", 1, 1).simulate().succeeds()
    lose(fed.state / "simulated")
    fed.job("Bowl", 2, 1).run().fails("holds a simulation")
    alter(fed.state / "simulated")
    fed.simulate().succeeds()


@DAMAGE
def test_a_key_that_is_damaged_before_it_was_shown_is_made_again(fed, damage):
    fed.job("Bowl", 1, 1).coordinator()
    fed.worker("a", setup=die(points.before_enrolling)).wait()
    damage(fed.folder / "a/new-key.pem")
    fed.worker("a").succeeds()


def test_an_invitation_for_no_number_of_hours_leaves_the_site_list_whole(fed):
    fed.invite("a")
    fed.admin("invite", "b", "--hours", "nan", "--advertise", fed.advertised).fails("not nan")
    assert fed.states() == {"a": "invited"}


def test_a_scripts_note_of_its_final_model_is_named_if_damaged(fed, monkeypatch):
    coordinator = weights_job(fed, Point(), 1).coordinator()
    climb(fed)
    coordinator.succeeds()
    monkeypatch.setattr("fedstride.worker.loop.DEFAULT_LEASE", 0.01)
    for damage in (alter, tear):
        damage(fed.folder / "site-0/final.json")
        with pytest.raises(FedstrideError, match=r"final\.json is damaged"):
            climb(fed)
