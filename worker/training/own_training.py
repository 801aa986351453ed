"""Trains a site's own model, for a baseline or to fine-tune: its usual rounds, with nobody else."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.storage.blobs import Bytes
from fedstride.common.training.weights import is_masked
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.storage.outbox import Payload
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.personal import pack_personal

if TYPE_CHECKING:
    from fedstride.worker.training.session import Work


class Alone(Algorithm):
    """Plain training, in which one of torch's optimisers goes on from round to round."""

    def begin(self, local: LocalRound) -> None:
        local.keeps_optimizer = type(local.optimizer).__module__.startswith("torch.optim.")


def train_own(work: Work) -> Payload:
    """Train, and name the model in the update's state. Only one to be shared is its tensors too."""
    session, asked, inputs = work.session, work.assignment.own, work.inputs
    weights, hooks = session.weights, session.hooks_for(work.assignment)
    update, folder = pb.Update(manifest_digest=weights.manifest.digest), inputs.start.parent
    if not asked.rounds:
        return Payload(update, [])
    assignment = pb.Assignment(round_id=work.assignment.round_id, train=True, own=asked)
    with ExitStack() as carried:
        for number in asked.rounds:
            assignment.round_id.round = number
            done = session.work(assignment, inputs, work.check)
            if done.defect or not done.examples:
                update.defect = done.defect
                return Payload(update, [])
            state = session.site_state(hooks) | {"model": [*weights.pack(session.packing)]}
            carried.close()
            paths = {name: _scratch(x, folder, carried) for name, x in state.items() if x}
            inputs = Inputs(paths.pop("model"), state=paths)
    tensors = [*weights.pack(session.packing)]
    update.state["model"].CopyFrom(work.save(tensors).to_proto())
    if personal := pack_personal(weights):
        update.state["personal"].CopyFrom(work.save(personal).to_proto())
    has_diverged = any(map(is_masked, weights.trainable())) and not session.hooks.has_masks
    if not asked.share or has_diverged:
        return Payload(update, [])
    update.examples = done.examples
    return Payload(update, tensors)


def _scratch(pieces: Iterable[Bytes], folder: Path, stack: ExitStack) -> Path:
    """A file that lasts as long as the stack. It has no name, so a kill leaves nothing."""
    file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    file.writelines(pieces)
    file.flush()
    return Path(f"/dev/fd/{file.fileno()}")
