"""Pooled scores, evaluation alone, personal tensors and baselines, against independent figures."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import matthews_corrcoef

import fedstride
from tests.support import points, study
from tests.support.faults import die
from tests.support.federation import Federation
from tests.support.scripts import site
from tests.support.study import by_sklearn, model_from, predictions, rows

POOLED = ["auroc", "average_precision", "f1", "brier"]
NAMES = ["site-0", "site-1", "site-2"]


def job(fed, task="Clinics", rounds=3, count=3, keys=None, **sections):
    fed.tasks = study.__file__
    fed.job(task, rounds, count, **sections)
    with (fed.folder / "job.toml").open("a") as file:
        for key, value in ({"scores": POOLED} | (keys or {})).items():
            file.write(f"\n{key} = {json.dumps(value)}")
    return fed


def scores(fed):
    return json.loads((fed.state / "scores.json").read_text())


def site_files(fed, name="model.safetensors"):
    return [fed.state / "workers" / each / name for each in NAMES]


def assert_true(found, paths, sites=range(3)):
    expected = by_sklearn(*predictions(paths, sites))
    assert {name: found[name] for name in POOLED} == pytest.approx(expected, abs=1e-3)


def test_pooled_scores_are_those_of_all_rows_with_masks_and_in_a_simulation(tmp_path):
    found = {}
    for command, is_masked in [("run", False), ("run", True), ("simulate", True)]:
        with Federation(tmp_path / f"{command}{is_masked}") as fed:
            job(fed, "WithHoldout", privacy={"secure_aggregation": is_masked})
            getattr(fed, command)().succeeds()
        final = found[command, is_masked] = scores(fed)
        model = fed.state / "model.safetensors"
        assert_true(final["test"], [model] * 3)
        assert_true(final["holdout"], [model], [3])
        low, high = final["details"]["test"]["intervals"]["auroc"]
        assert low < final["test"]["auroc"] < high
        assert final["sites"] == NAMES and all("auroc" in x["test"] for x in fed.lines())
        if is_masked:
            assert set(final["by_site"]["site-1"]["test"]) == {"loss", "accuracy"}
        else:
            assert_true(final["by_site"]["site-1"]["test"], [model], [1])
        for path in site_files(fed):
            assert path.read_bytes() == model.read_bytes()
            saved = path.with_name("saved") / "mean.json"
            assert saved.read_text() == (fed.state / "saved/mean.json").read_text()
    assert found["run", True] == found["simulate", True]


def test_scores_can_be_added_to_a_finished_run(fed):
    job(fed, "WithHoldout", keys={"scores": []}).simulate().succeeds()
    digest = fed.digest()
    fed.simulate("--set", f"scores={json.dumps(POOLED)}").succeeds()
    assert fed.digest() == digest
    assert_true(scores(fed)["test"], [fed.state / "model.safetensors"] * 3)
    assert_true(scores(fed)["holdout"], [fed.state / "model.safetensors"], [3])


def test_a_finished_run_is_scored_again_when_its_test_data_changes(fed):
    job(fed, "ScoredOn", local={"baseline": True})
    fed.simulate("--set=options.part=train").succeeds()
    before = scores(fed)
    fed.simulate().succeeds()
    assert_true(scores(fed)["test"], [fed.state / "model.safetensors"] * 3)
    assert_true(scores(fed)["holdout"], [fed.state / "model.safetensors"], [3])
    assert scores(fed)["alone"]["brier"] != before["alone"]["brier"]


def test_a_site_that_missed_the_baseline_catches_up(fed):
    job(fed, "ScoredOn", 1, local={"baseline": True}, workers={"quorum": 2, "lease": 1})
    coordinator, _ = fed.coordinator(), fed.workers(2)
    fed.worker("site-2", setup=die(points.before_own_training))
    coordinator.succeeds()
    assert scores(fed)["sites_by_score"]["alone"] == NAMES[:2]
    coordinator, _ = fed.coordinator("--set=workers.quorum=3"), fed.workers()
    coordinator.succeeds()
    assert_true(scores(fed)["alone"], [fed.folder / x / "alone.safetensors" for x in NAMES])


def test_a_tasks_own_metric_is_pooled(fed):
    job(fed, "OwnMetric", 4, keys={"scores": []}, local={"lr": 0.2}).simulate().succeeds()
    labels, chances = predictions([fed.state / "model.safetensors"] * 3)
    expected = matthews_corrcoef(labels, chances > 0.5)
    assert expected > 0.1 and scores(fed)["test"]["mcc"] == pytest.approx(expected, abs=1e-6)


def test_a_metric_that_is_no_mean_is_refused_with_the_remedy(fed):
    job(fed, "BatchF1").simulate().fails("val_f1", 'scores = ["f1"]')


def test_zero_rounds_score_a_checkpoint_and_change_nothing(fed):
    given = study.Clinics().model().state_dict()
    given["1.running_mean"] += 3  # which any training pass would correct
    save_file(given, path := fed.folder / "given.safetensors")
    job(fed, rounds=0, keys={"weights": path.name}).run().succeeds()
    torch.testing.assert_close(fed.model(), dict(given), atol=0, rtol=0)
    assert_true(scores(fed)["test"], [path] * 3)
    assert (scores(fed)["round"], fed.lines()) == (0, [])
    assert "done" in fed.admin("status").succeeds().stdout
    del given["3.bias"]
    save_file(given, path)
    fed.simulate("--state", "other").fails("does not fit the task's model: it lacks 3.bias")


def test_personal_tensors_stay_at_their_sites_through_an_early_stop_and_a_rollback(tmp_path):
    local, files = {"personal": ["1.*"], "lr": 0.3}, {}
    for command in ("run", "simulate"):
        with Federation(tmp_path / command) as fed:
            stop = {"metric": "brier", "patience": 2, "min_change": 0.01}
            getattr(job(fed, rounds=20, local=local, stop=stop), command)().succeeds()
            assert scores(fed)["round"] <= len(fed.lines()) < 20
            assert_true(scores(fed)["test"], site_files(fed))
            assert not fed.model()["1.running_mean"].any()
            means = [load_file(path)["1.running_mean"] for path in site_files(fed)]
            assert not torch.allclose(means[0], means[2], atol=0.1)
            back = len(fed.lines()) - 2
            fed.command("rollback", back, "--state", fed.state).succeeds()
            getattr(fed, command)("--set=stop=default", f"--set=rounds={back}").succeeds()
            files[command] = [path.read_bytes() for path in site_files(fed)]
    with Federation(tmp_path / "short") as fed:
        job(fed, rounds=back, local=local).simulate().succeeds()
    assert files["run"] == files["simulate"] == [path.read_bytes() for path in site_files(fed)]


def test_a_pattern_that_matches_nothing_is_refused(fed):
    job(fed, local={"personal": ["bn.*"]}).simulate().fails("'bn.*', which matches no name")


def trained_by_hand(start, index, steps):
    model, (inputs, labels) = model_from(start).train(), rows(index, "train")
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_each_site_trains_alone_and_fine_tunes(fed, command):
    save_file(study.Clinics().model().state_dict(), start := fed.folder / "start.safetensors")
    local = {"baseline": True, "cross_site": True, "finetune": 2, "epochs": 2}
    keys = {"weights": start.name}
    job(fed, "FullBatches", keys=keys, local=local, transport={"compression": "int8"})
    getattr(fed, command)().succeeds()
    final, alone, tuned = scores(fed), site_files(fed, "alone.safetensors"), site_files(fed)
    published = fed.state / "model.safetensors"
    torch.testing.assert_close(load_file(alone[1]), trained_by_hand(start, 1, 6))
    torch.testing.assert_close(load_file(tuned[1]), trained_by_hand(published, 1, 4))
    assert_true(final["test"], [published] * 3)
    assert_true(final["alone"], alone)
    assert_true(final["finetuned"], tuned)
    assert_true(final["by_site"]["site-2"]["alone"], alone[2:], [2])
    assert_true(final["cross_site"]["site-0"]["site-1"], alone[:1], [1])
    again = getattr(fed, command)().succeeds()
    assert "trains alone" not in again.stderr and scores(fed) == final


def test_a_model_travels_only_from_a_site_that_allows_it(fed):
    job(fed, rounds=1, count=2, local={"baseline": True, "cross_site": True})
    coordinator = fed.coordinator()
    workers = [fed.worker("site-0", "--allow-cross-site"), fed.worker("site-1")]
    assert "no row for site-1" in coordinator.succeeds().stderr
    assert all(worker.succeeds() for worker in workers)
    assert {name: list(row) for name, row in scores(fed)["cross_site"].items()} == {
        "site-0": ["site-0", "site-1"]
    }


def test_a_killed_site_and_coordinator_keep_personal_tensors_and_the_baseline(tmp_path):
    local = {"personal": ["1.*", "3.bias"], "baseline": True}
    sections = {"local": local, "privacy": {"secure_aggregation": True}}
    with Federation(tmp_path / "calm") as calm:
        job(calm, rounds=6, count=2, **sections).simulate().succeeds()
    with Federation(tmp_path / "killed") as fed:
        job(fed, rounds=6, count=2, **sections)
        coordinator, workers = fed.coordinator(), fed.workers()
        coordinator.says("round 2/6")
        workers[1].kill()
        fed.worker("site-1")
        coordinator.says("trains alone")
        coordinator.kill()
        fed.coordinator().succeeds()
    assert scores(fed) == scores(calm)
    for name in ("site-1/model.safetensors", "site-1/alone.safetensors"):
        assert (fed.folder / name).read_bytes() == (calm.state / "workers" / name).read_bytes()


def test_a_script_has_pooled_scores_personal_tensors_and_a_baseline(fed):
    model, (inputs, labels) = study.Clinics().model(), rows(1, "train")
    fedstride.save_weights(model, start := fed.folder / "start.safetensors")
    (fed.folder / "job.toml").write_text(
        f"weights = '{start.name}'\nrounds = 3\nscores = {json.dumps(POOLED)}\n"
        "workers.count = 1\nlocal.personal = '1.*'\nlocal.baseline = true"
    )
    coordinator, seen = fed.coordinator(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)

    def evaluate(model):
        for batch in zip(*(each.split(50) for each in rows(1, "test")), strict=True):
            yield model(batch[0]), batch[1]

    where = site(fed)
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1, evaluate=evaluate, **where):
        seen.append((round_.number, round_.is_own))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    coordinator.succeeds()
    assert seen == [(number, is_own) for is_own in (False, True) for number in (1, 2, 3)]
    own, alone = (where["state"] / f"{name}.safetensors" for name in ("model", "alone"))
    torch.testing.assert_close(model.state_dict(), load_file(own), atol=0, rtol=0)
    torch.testing.assert_close(load_file(alone), trained_by_hand(start, 1, 3))
    assert model[1].running_mean.any() and not fed.model()["1.running_mean"].any()
    assert_true(scores(fed)["test"], [own], [1])
    assert_true(scores(fed)["alone"], [alone], [1])
    assert scores(fed)["by_site"].popitem()[1]["examples"] == 120
