"""Decides which updates count: it screens each report, then finds a round's outliers. No I/O.

Honest sites differ a lot. One with a hundred times the steps may move a hundred times as far, and
one with new data moves while the others have converged. So a move is an outlier only if it is far
longer than the median site's for as many steps, far longer than any that counted before, and long
enough beside the model itself to harm it.
"""

import math
from collections.abc import Mapping
from statistics import median_low

from fedstride.common import limits
from fedstride.common.job.schema import withhold
from fedstride.common.scoring.tally import word_count
from fedstride.common.storage.blobs import DIGEST
from fedstride.common.tensors.deltas import Lengths
from fedstride.common.tensors.packing import Role
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.rounds.requests import OwnTraining
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.rounds.secure_sum import keys_defect
from fedstride.coordinator.run.scores import has_losses
from fedstride.coordinator.run.state import MetricState
from fedstride.proto import federation_pb2 as pb

_FACTORS: dict[Role, int] = {"trainable": 30, "buffer": 300}  # a variance goes by squares
_OVER_THE_LONGEST = 3
_HARMLESS = 0.05  # of the initial model's length, where the site's loss rose; or else all of it
_BLOWN_UP = 10  # times the untrained loss, and the median site's
_LEAP = 100


def screen(
    update: pb.Update, assignments: Assignments, round_: Round, *, needs_keys: bool
) -> str | None:
    """Strip the report of what was not asked for, and say why it is malformed, if it is."""
    if problem := _over_a_limit(update):
        return problem
    if not assignments.discloses.statistics:
        withhold(update)
    if not (round_.trains or (isinstance(round_.request, OwnTraining) and round_.request.share)):
        update.examples = 0
    if not (assignments.sites_evaluate and update.test_examples):
        update.ClearField("test")
    is_tallied = assignments.sites_tally and not (round_.trains and assignments.scores_apart)
    if not (is_tallied and update.test_examples):
        update.ClearField("tally")
    is_masked = needs_keys and (update.examples or update.tally.layout)
    if not is_masked:
        update.ClearField("keys")
    if update.defect:
        return None
    if update.manifest_digest != assignments.manifest.digest:
        return "its tensors' names, shapes or dtypes are not the model's"
    if not all(DIGEST.fullmatch(blob.digest) for blob in update.state.values()):
        return "its state has no digest"
    try:
        if update.tally.layout:
            word_count(update.tally.layout)
    except ValueError:
        return "its tally is malformed"
    return keys_defect(update.keys) if is_masked else None


def _over_a_limit(update: pb.Update) -> str | None:
    counts = update.examples, update.test_examples, update.probed_examples
    if (examples := max(*counts, *update.scored_examples.values())) > limits.EXAMPLES:
        return f"it claims {examples} examples; the limit is {limits.EXAMPLES}"
    for what, names in (("metric", update.test), ("state", update.state)):
        if len(names) > limits.METRICS:
            return f"it has {len(names)} {what}s; the limit is {limits.METRICS}"
        if any(len(name) > limits.METRIC_NAME_LENGTH for name in names):
            return f"it has a {what} whose name is over {limits.METRIC_NAME_LENGTH} characters"
    return None


def find_outliers(
    updates: Mapping[str, pb.Update], moves: Mapping[str, Lengths], history: MetricState
) -> dict[str, str]:
    """Each outlier's name, with the reason. Masks hide the `moves`, and leave only the losses."""
    trained = {name: update for name, update in updates.items() if update.examples}
    found = _diverged(trained, history.first_losses.get("training"))
    measured = {name: moves[name] for name in trained if name in moves}
    for role, factor in _FACTORS.items() if len(measured) > 1 else ():
        lengths = {name: each[role] for name, each in measured.items()}
        steps = {name: max(1, trained[name].steps) for name in measured}
        usual = median_low(lengths.values())
        usual_step = median_low(lengths[name] / steps[name] for name in measured)
        longest, size = history.longest_moves.get(role, 0), history.lengths[role]
        least = max(usual, size) if role == "buffer" else usual  # statistics may have settled
        for name, length in lengths.items():
            harmless = size * (_HARMLESS if _has_risen(trained[name]) else 1)
            floor = max(_OVER_THE_LONGEST * longest, harmless)
            if least and length > max(floor, factor * max(least, usual_step * steps[name])):
                what = "parameters" if role == "trainable" else "buffers"
                found[name] = (
                    f"its {what} moved by {length:.3g}, and the median site's by {usual:.3g}; "
                    "check the scale of its data"
                )
    return found


def note_moves(moves: list[Lengths], history: MetricState) -> bool:
    """Record the moves that counted. Says whether all of them together have leapt."""
    earlier = history.longest_moves.get("trainable")
    for role in _FACTORS if moves else ():
        longest = max(each[role] for each in moves)
        history.longest_moves[role] = max(longest, history.longest_moves.get(role, 0))
    return bool(moves and earlier and median_low(x["trainable"] for x in moves) > _LEAP * earlier)


def _diverged(updates: Mapping[str, pb.Update], untrained: float | None) -> dict[str, str]:
    """Those whose own training raised their loss, far beyond anyone else's."""
    updates = {
        name: each
        for name, each in updates.items()
        if has_losses(each) and not math.isnan(each.train_loss)
    }
    if len(updates) < 2:
        return {}
    usual = median_low(abs(each.train_loss) for each in updates.values())
    first = median_low(abs(each.first_loss) for each in updates.values())
    bar = _BLOWN_UP * max(usual, first, untrained or 0.0, 1.0)
    return {
        name: f"its training loss rose to {each.train_loss:.3g}, where the median site's is "
        f"{usual:.3g}; check the scale of its data"
        for name, each in updates.items()
        if each.train_loss > bar and _has_risen(each)
    }


def _has_risen(update: pb.Update) -> bool:
    return update.train_loss > 2 * abs(update.first_loss)
