"""The state folder of a made-up run that has published pooled scores."""

from fedstride.common.storage import files
from fedstride.coordinator.run.metrics import FinalScores
from fedstride.coordinator.run.state import RunState
from tests.support.records import record


def study(folder, rounds=2, site="lyon", confusion=((70, 10), (5, 15)), scores=(), **job):
    """`site` loses by federating and graz gains. `scores` replaces parts of scores.json."""
    details = {
        "examples": 100,
        "intervals": {"auroc": (0.8, 0.9)},
        "no_skill": {"auroc": 0.5},
        "confusion": confusion,
        "roc": [(0, 0), (0.125, 0.75), (1, 1)],
        "precision_recall": [(0, 1), (0.75, 0.6), (1, 0.2)],
        "calibration": [(0.1, 0.05, 80), (0.5, 0, 0), (0.9, 0.8, 20)],
    }
    published = {
        "round": min(rounds, 1),
        "sites": ["graz", site],
        "test": {"accuracy": 0.85, "auroc": 0.85, "rmse": 0.3},
        "holdout": {},
        "alone": {"auroc": 0.7, "rmse": 0.4},
        "finetuned": {"auroc": 0.88},
        "by_site": {
            "graz": _site(60, 0.9, (0.85, 0.95), alone=0.6),
            site: _site(40, 0.75, (0.65, 0.85), alone=0.8),
        },
        "cross_site": {"graz": {site: {"auroc": 0.55}}, site: {"graz": {"auroc": 0.65}}},
        "details": {"test": details, "alone": {"roc": [(0, 0), (0.3, 0.7), (1, 1)]}},
    } | dict(scores)
    job = {"scores": ["auroc", "rmse"], "workers": {"count": 3}} | job
    state = record(folder, [{"test": {"accuracy": 0.8, "auroc": 0.83}}] * rounds, **job)
    run = files.read_record(state.progress, RunState)
    run.model.published, run.model.published_after = FinalScores(**published), rounds
    files.write_record(state.progress, run)
    return state


def _site(examples, auroc, interval, alone):
    return {
        "examples": examples,
        "test": {"auroc": auroc, "rmse": 0.3},
        "intervals": {"auroc": interval},
        "alone": {"auroc": alone, "rmse": 1 - alone},
    }
