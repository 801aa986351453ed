"""Checks an update's report, before any of its tensors is sent. No I/O."""

from fedstride.common import limits
from fedstride.common.job.schema import withhold
from fedstride.common.storage.blobs import DIGEST
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.rounds.secure_sum import keys_defect
from fedstride.proto import federation_pb2 as pb


def screen(
    update: pb.Update, assignments: Assignments, *, trains: bool, needs_keys: bool
) -> str | None:
    """Strip the report of what was not asked for, and say why it is malformed, if it is."""
    if problem := _over_a_limit(update):
        return problem
    if not assignments.discloses.statistics:
        withhold(update)
    if not trains:
        update.examples = 0
    if not (assignments.sites_evaluate and update.test_examples):
        update.ClearField("test")
    if update.defect:
        return None
    if update.manifest_digest != assignments.manifest.digest:
        return "its tensors' names, shapes or dtypes are not the model's"
    if not all(DIGEST.fullmatch(blob.digest) for blob in update.state.values()):
        return "its state has no digest"
    return keys_defect(update.keys) if needs_keys and update.examples else None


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
