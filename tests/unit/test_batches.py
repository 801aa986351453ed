import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import fedstride
from fedstride.common.errors import FedstrideError
from fedstride.common.training.batches import Batches
from fedstride.common.training.evaluation import evaluate

CPU = torch.device("cpu")
NINE = TensorDataset(torch.arange(9))


@pytest.mark.parametrize(
    "data",
    [NINE, Subset(TensorDataset(torch.arange(20)), range(9)), list(NINE), DataLoader(NINE, 4)],
)
@pytest.mark.parametrize(("no_lone", "sizes"), [(False, [4, 4, 1]), (True, [4, 5])])
def test_an_epoch_has_every_example_once(data, no_lone, sizes):
    batches = Batches(data, 4, CPU, shuffle=True, no_lone_example=no_lone)
    epoch = [batch[0].tolist() for batch in batches]
    assert (list(map(len, epoch)), len(batches), batches.examples) == (sizes, len(sizes), 9)
    assert sorted(example for batch in epoch for example in batch) == list(range(9))


def test_a_sampler_over_a_shared_dataset_gives_the_sites_size():
    loader = DataLoader(NINE, 2, sampler=SubsetRandomSampler([1, 2, 3]))
    assert Batches(loader, 32, CPU).examples == 3


def test_data_with_no_length_is_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([1])

    with pytest.raises(FedstrideError, match="Stream has no length"):
        Batches(Stream(), 4, CPU)


def test_nested_batches_move_to_the_device():
    data = [{"x": torch.ones(2), "pair": (torch.ones(1), "text")}] * 2
    [batch] = Batches(data, 2, torch.device("meta"))
    assert batch["x"].is_meta and batch["pair"][0].is_meta
    assert batch["pair"][1] == ("text", "text")


class Plain(fedstride.Task):
    model = train_data = None


def test_scores_weigh_a_short_batch_by_its_size():
    data = TensorDataset(torch.tensor([[9.0, 0], [9, 0], [9, 0]]), torch.tensor([0, 0, 1]))
    scores = evaluate(Plain(), nn.Identity(), Batches(data, 2, CPU).counted())
    assert scores.means == pytest.approx({"accuracy": 2 / 3, "loss": 3}, abs=1e-3)


def test_the_default_loss_says_what_to_do_about_dicts():
    with pytest.raises(FedstrideError, match="Define loss"):
        Plain().loss(nn.Identity(), {"x": 1, "y": 2})


def test_a_bad_metric_is_not_quoted_where_the_coordinator_would_see_it():
    class Chatty(Plain):
        def metrics(self, model, batch):
            return {"name": "Patient 4711"}

    with pytest.raises(FedstrideError, match="one number for each name") as caught:
        evaluate(Chatty(), nn.Identity(), [(None, 1)])
    assert "4711" not in str(caught.value)


class Sorted(IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        return iter(NINE)


@pytest.mark.parametrize("data", [DataLoader(NINE, 1), Sorted()])
def test_a_few_batches_of_sorted_data_come_from_all_over_it(data):
    assert [batch[0].item() for batch, _ in Batches(data, 1, CPU).spread(3)] == [0, 3, 6]


class Vast(IterableDataset):
    def __len__(self):
        return 10**12

    def __iter__(self):
        return iter(range(10**12))


@pytest.mark.parametrize(("data", "second"), [(DataLoader(range(10**12)), 50_000), (Vast(), 100)])
def test_a_few_batches_of_vast_data_come_from_near_its_start(data, second):
    assert [batch.item() for batch, _ in Batches(data, 1, CPU).spread(2)] == [0, second]
