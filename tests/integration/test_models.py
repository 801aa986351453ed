"""Any model and any site's data, through real processes."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.federation import Federation
from tests.support.reference import averaged, sketch_bytes
from tests.support.tasks import UNTOUCHED, Menagerie, bits


def test_every_kind_of_tensor_comes_back_as_it_went_out(fed):
    fed.job("Zoo", 3, 3, options={"sizes": [17, 3, 40]}, local={"batch_size": 8}).run().succeeds()
    fed.admin("export", 0, "--out", "initial.safetensors").succeeds()
    initial, trained = load_file(fed.folder / "initial.safetensors"), fed.model()

    model = Menagerie()
    forms = {name: (each.shape, each.dtype) for name, each in model.state_dict().items()}
    assert {name: (each.shape, each.dtype) for name, each in trained.items()} == forms
    model.load_state_dict(trained, strict=True)
    same = {name for name in trained if bits(trained[name]) == bits(initial[name])}
    assert same - {"encode.bias"} == UNTOUCHED  # BatchNorm cancels that bias
    for name in UNTOUCHED - {"frozen"}:
        assert bits(trained[name]) == bits(Menagerie().state_dict()[name])

    assert torch.equal(trained["encode.weight"], trained["decode.weight"])
    assert trained["masked"].isfinite().tolist() == [True, True, True, False]
    assert trained["seen"].tolist() == [True, True, True]
    assert trained["calls"] == trained["norm.num_batches_tracked"] == 3 * 5  # the largest site's
    assert (trained["norm.running_var"] > 0).all()
    # The weighted mean of each site's min(lowest, index), from an infinity that all replaced.
    lowest = [(3 + 2 * 40) / 60]
    for _ in range(2):
        lowest.append((3 * min(lowest[-1], 1) + 40 * lowest[-1]) / 60)
    assert trained["lowest"].item() == pytest.approx(averaged(lowest))

    # The frozen tensor differs at each site, so each needs it, but only once.
    first, second, third = fed.lines()
    # Updates have room to sketch three matrices. Tied layers leave it empty, so none comes back.
    up, _ = sketch_bytes(17 + 17 + 15)
    assert first["bytes_down"] - 3 * 16 == second["bytes_down"] == third["bytes_up"] - 3 * up


def test_awkward_site_sizes_under_batch_norm(fed):
    sizes = [17, 1, 0, 3, 400]  # a lone last example, one example, none, under a batch, many
    fed.job("Net", 2, 5, options={"sizes": sizes}, local={"batch_size": 16}).run().succeeds()
    assert [worker.examples for worker in fed.status().workers] == sizes
    assert all(len(line["workers"]) == 5 for line in fed.lines())
    assert all(tensor.isfinite().all() for tensor in fed.model().values())


def test_an_empty_site_has_no_weight(tmp_path):
    digests = []
    for count in (2, 3):
        with Federation(tmp_path / str(count)) as fed:
            fed.job("Bowl", 3, count, options={"sizes": [4, 9, 0]}).run().succeeds()
            digests.append(fed.digest())
    assert digests[0] == digests[1]


@pytest.mark.parametrize("per_round", [3, 1])
def test_every_site_empty(fed, per_round):
    fed.job("Bowl", 2, 3, options={"sizes": [0, 0, 0]}, workers={"per_round": per_round})
    fed.run().fails("every site is empty")
    assert not (fed.state / "model.safetensors").exists()


def test_dict_batches_from_loader_processes_survive_a_restart(tmp_path):
    with Federation(tmp_path / "whole") as whole, Federation(tmp_path / "split") as split:
        whole.job("Loaded", 3, 2).run().succeeds()
        split.job("Loaded", 1, 2).run().succeeds()
        split.run("--set", "rounds=3").succeeds()
        assert whole.digest() == split.digest()
        assert whole.model()["1.num_batches_tracked"] == 3 * 4  # 33 examples: 8, 8, 8 and 9


def test_a_different_model_is_told_which_tensor_differs(fed):
    coordinator = fed.job("Net", 1, 1).coordinator()
    told = "tensor 0.bias is float32 [9] (trainable) on this worker, but float32 [8]"
    fed.worker("site-0", "--adapted", task="Wider").fails(told)
    coordinator.says(told)
    fed.worker("site-0").succeeds()
    coordinator.succeeds()


def test_the_users_traceback_shows_on_that_worker_alone(fed):
    coordinator = fed.job("Broken", 2, 2).coordinator()
    broken = fed.workers()[1]
    broken.fails('tasks.py", line', "raise FileNotFoundError", "patient-4711", traceback=True)
    coordinator.says("site-1 left: The task raised FileNotFoundError")
    assert "patient-4711" not in coordinator.stderr


def test_run_fails_with_the_task_even_if_a_quorum_is_left(fed):
    run = fed.job("Broken", 10_000, 3, workers={"quorum": 2}).run()
    run.fails("site-1: error: The task raised FileNotFoundError", traceback=True)
    assert not run.group()


def test_changing_a_frozen_parameter_is_not_silently_lost(fed):
    fed.job("Spoiled", 2, 1, options={"how": "frozen"}).run().fails("register_buffer")


def test_a_stream_that_ends_in_a_lone_unlabelled_example(fed):
    fed.job("Streamed", 3, 1).run().succeeds()
    assert all(0 < line["train_loss"] < 5 for line in fed.lines())
    assert fed.model()["1.num_batches_tracked"] == 3  # the batch of 32 alone
