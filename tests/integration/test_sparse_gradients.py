import pytest
import torch

from fedstride.common.job.schema import BUILT_IN
from tests.support.changing import simulate
from tests.support.federation import Federation

LOCAL = {"lr": 0.2, "batch_size": 2}


@pytest.mark.parametrize("name", ["stride", "fedprox", "fedacg", "scaffold"])
def test_sparse_gradients_give_the_model_that_dense_ones_do(tmp_path, name):
    algorithm, models = {"name": name, "mu": 1 if name.startswith("fed") else None}, []
    for sparse in (True, False):
        with Federation(tmp_path / str(sparse)) as fed:
            sections = {"algorithm": algorithm, "options": {"sparse": sparse}, "local": LOCAL}
            models.append(simulate(fed, "Items", 3, 2, **sections))
    torch.testing.assert_close(*models, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", BUILT_IN)
def test_sparse_adam_learns(fed, name):
    simulate(fed, "Items", 3, 2, algorithm={"name": name}, options={"adam": True}, local=LOCAL)
    first, second, third = (line["holdout"]["loss"] for line in fed.lines())
    assert first > second > third
