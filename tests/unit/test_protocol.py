"""A job sends only the keys that it uses, and refuses only the workers that lack what it needs."""

import pytest

from fedstride.common.job.conflicts import WORKER_FEATURES
from fedstride.common.job.schema import Job, Recipe
from fedstride.proto import federation_pb2 as pb
from tests.support.memory import World


def recipe(**keys):
    return Job(task="t.py:T", rounds=1, workers={"count": 2}, **keys).recipe()


def test_a_recipe_spells_out_the_arithmetic_and_no_feature_that_is_off():
    assert recipe(algorithm={"name": "stride", "average": True, "max_share": 0.9}) == {
        "seed": 0,
        "local": {"epochs": 1, "batch_size": 32, "lr": 0.05},
        "algorithm": {"name": "stride", "momentum": 0.8},
    }


def test_a_feature_that_is_on_is_sent_with_its_defaults():
    privacy = {"secure_aggregation": True, "per_example": {"epsilon": 2.0}}
    sent = recipe(privacy=privacy, algorithm={"name": "a/b.py:Mine", "options": {"k": None}})
    guarantee = {"epsilon": 2.0, "delta": 1e-5, "clip": 1.0}
    assert sent["privacy"] == {"secure_aggregation": True, "range": 16.0, "per_example": guarantee}
    assert sent["algorithm"] == {"name": ":Mine", "options": {"k": None}}
    assert Recipe.model_validate(sent).privacy.per_example.epsilon == 2


def test_a_worker_that_lists_no_features_trains_a_stride_job():
    world = World(2, algorithm={"name": "stride"})
    world.scheduler.check_features("s0", [])
    assert world.play().published == 10


@pytest.mark.parametrize(
    ("keys", "lacking"),
    [
        ({}, "sketches (for stride-plus)"),
        ({"transport": {"compression": "int8"}}, "site-state (for transport.compression)"),
        ({"local": {"steps": 3}}, "site-state (for local.steps)"),
        ({"privacy": {"secure_aggregation": True}}, "secure-sum (for privacy.secure_aggregation)"),
        ({"privacy": {"per_example": {"epsilon": 1.0}}}, "dp-sgd (for privacy.per_example)"),
    ],
)
def test_a_worker_is_refused_by_the_name_of_what_it_lacks_until_it_is_upgraded(keys, lacking):
    scheduler = World(2, **keys).scheduler
    scheduler.check_features("s0", [])
    scheduler.hear("s0", 0, pb.Heartbeat(ready=True))
    assert lacking in scheduler.directive("s0").end.failure
    assert lacking in scheduler.roster.absence("s0", 0) and not scheduler.roster.members
    scheduler.check_features("s0", WORKER_FEATURES)
    scheduler.hear("s0", 0, pb.Heartbeat(ready=True))
    assert scheduler.directive("s0").HasField("idle") and "s0" in scheduler.roster.members
