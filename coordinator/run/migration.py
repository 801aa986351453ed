"""Reads run.json, in the present format or in format 1. The next commit writes the present one."""

from typing import Any

from pydantic import RootModel, ValidationError

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run import recording
from fedstride.coordinator.run.metrics import HistoryReader, Line, SiteLine, SiteLines
from fedstride.coordinator.run.scores import TRAIN_LOSS, Score, Scores
from fedstride.coordinator.run.state import RunState


def read_state(folder: CoordinatorFolder) -> RunState:
    record = files.read_record(folder.progress, RootModel[dict[str, Any]]).root
    try:
        if "model" in record:
            return RunState.model_validate(record)
        return _from_format_1(record, folder)
    except ValidationError, LookupError, TypeError:
        raise files.damaged(folder.progress) from None


def _from_format_1(old: dict[str, Any], folder: CoordinatorFolder) -> RunState:
    """Converts format 1, which had all keys at the top, no digests, and only ranks of scores."""
    job, sites = old["job"], old["members"]
    for anchor in filter(None, (site["anchor"] for site in sites.values())):
        anchor["state"] = {name: anchor[name] for name in ("memory", "residual") if anchor[name]}
    history = {}
    if folder.metrics.exists() or old["metrics_size"]:
        history = {
            "rounds": Blob.of([map_file(folder.metrics)[: old["metrics_size"]]]),
            "sites": Blob.of([map_file(folder.site_metrics)[: old["site_metrics_size"]]]),
            "new_rounds": old["metrics_tail"],
            "new_sites": old["site_metrics_tail"],
        }
    parts = {
        "model": old | {"manifest": Blob.of([folder.manifest.read_bytes()])},
        "members": old | {"sites": sites, "awaited": job["workers"]["count"] if sites else 0},
        "metrics": old | {"history": history},
    }
    state = RunState.model_validate(old | {"algorithm": old, "privacy": old} | parts)
    if (guarantee := job["privacy"].get("per_example")) and state.round:
        # Sites did not say what they had spent, but it is no more than this.
        state.privacy.example_epsilon = guarantee["epsilon"] if old["dismissed"] else None
    _recover_scores(state, folder)
    merits = {each["round"]: each["merit"] or [] for each in old["checkpoints"]}
    state.model.best = max(reversed(state.model.sound()), key=lambda each: merits[each.round])
    if old["dismissed"]:
        state.model.published = recording.final_scores(state, state.model.head)
        state.model.published_after = state.round
    return state


def _recover_scores(state: RunState, folder: CoordinatorFolder) -> None:
    metrics, kept = state.metrics, {each.round: each for each in state.model.checkpoints}
    rounds = [*HistoryReader(folder.metrics, Line), *metrics.history.new_rounds, metrics.unscored]
    for line in filter(None, rounds):
        state.privacy.site_epsilon = line.epsilon
        if line.round in kept:
            known = {name: x for name, x in line.holdout.items() if x is not None}
            kept[line.round].scores = Scores.of_holdout(known)
    unscored = SiteLines(round=state.round, sites=metrics.unscored_sites)
    written = HistoryReader(folder.site_metrics, SiteLines)
    for lines in [*written, *metrics.history.new_sites, unscored]:
        for name, site in lines.sites.items() if lines.round in kept else ():
            for key, score in _site_scores(site).items():
                kept[lines.round].scores.columns.setdefault(key, {})[name] = score
    for checkpoint in kept.values():
        checkpoint.scores.are_of_global = checkpoint.model != checkpoint.blob
        metrics.reported = sorted({*metrics.reported, *checkpoint.scores.columns})
    if state.members.dismissed and state.round == state.job["rounds"]:  # it has ended, and scored
        state.model.head.scores.are_complete, state.model.head.scores.are_of_global = True, False


def _site_scores(site: SiteLine) -> dict[str, Score]:
    scores = {f"test/{name}": (x, site.test_examples) for name, x in site.test.items()}
    scores[TRAIN_LOSS] = site.train_loss, site.examples
    return {key: Score(x, count) for key, (x, count) in scores.items() if x is not None and count}
