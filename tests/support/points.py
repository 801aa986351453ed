"""The moments at which tests kill a process. Each is known by the state then, never by a count."""

from pathlib import Path

from fedstride.common.algorithm import GlobalRound
from fedstride.common.privacy import masks
from fedstride.common.storage import files
from fedstride.common.storage.blobs import CHUNK, Blob
from fedstride.common.storage.partial_file import PartialFile
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.aggregation.aggregator import Mean
from fedstride.coordinator.aggregation.next_global import GlobalUpdater
from fedstride.coordinator.aggregation.spool import SpoolWriter
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.rounds.secure_sum import SecureSum
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.selection import ModelSelection
from fedstride.coordinator.run.state import RunState
from fedstride.coordinator.run.store import RunStore
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.site_runner import SiteRunner, SiteWork
from fedstride.worker.privacy.masking import Masker
from fedstride.worker.privacy.opened_sums import OpenedSums
from fedstride.worker.privacy.policy import Budget
from fedstride.worker.rpc import identity, transfers
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.rpc.link import Link
from fedstride.worker.storage.store import GlobalStore, InputFiles
from fedstride.worker.stride import Stride
from fedstride.worker.training.trainer import Trainer
from tests.support.faults import Point

_ROUND_OF = {
    pb.Assignment: lambda assignment: assignment.round_id.round,
    pb.Update: lambda update: update.round_id.round,
    Directive: lambda directive: directive.assignment.round_id.round,
    transfers.Upload: lambda upload: upload.first.ListFields()[0][1].round_id.round,
    SiteWork: lambda work: pb.Assignment.FromString(work.assignment).round_id.round,
    Round: lambda round_: round_.number,
    GlobalRound: lambda closing: closing.number,
}


def _in_round(number, condition=lambda call: True):
    def is_due(call):
        holder = call.nearest(*_ROUND_OF)
        return holder is not None and _ROUND_OF[type(holder)](holder) == number and condition(call)

    return is_due


def _state(condition):
    return lambda call: condition(call.nearest(RunState))


def _commits(number):
    """A process that resumes after this round commits it once more, which does not count."""
    return lambda call: call.nearest(RunState).round == number > call.nearest(RunStore).read().round


def _spooled_round(path):
    _lineage, number, _site = path.name.split("-")
    return int(number)


def _has_one_chunk(file):
    return file.hasher.size == CHUNK


def amid_replacing(name):
    """The file's draft is on the disk, and has not yet taken its place."""
    return Point("after", files.sync, lambda call: call.nearest(Path).name == f".{name}.draft")


# The coordinator


def before_first_commit():
    """Of this process. A new run has saved its first checkpoint, and has no run.json."""
    return Point("before", RunStore.commit)


def after_enrolling(index):
    return Point("after", Sites.enrol, lambda call: index in [x.index for x in call.nearest(list)])


def before_recording_members():
    return Point("before", RunStore.commit, _state(lambda state: state.members.sites))


def amid_upload(number):
    def is_second(call):
        file = call.nearest(SpoolWriter).incoming
        return _spooled_round(file.path) == number and _has_one_chunk(file)

    return Point("after", SpoolWriter.add, is_second)


def before_verdict(number):
    return Point("after", Round.accept, _in_round(number))


def after_first_reply(phase):
    return Point(
        "after", SecureSum.take, lambda call: call.nearest(pb.SecureSumAnswer).phase == phase
    )


def before_closing(number):
    """Every update is in, and a secure sum has been opened."""
    return Point("before", Run._close, _in_round(number))


def amid_sum(number):
    def is_past_the_first_block(call):
        return _spooled_round(call.nearest(Mean).paths[0]) == number and call.nearest(Span).start

    return Point("after", Mean.block, is_past_the_first_block)


def after_recording_noised_mean(number):
    is_due = _state(lambda state: state.round + 1 == number and state.privacy.release)
    return Point("after", RunStore.record, is_due)


def before_next_global(number):
    return Point("before", GlobalUpdater.next_global, _in_round(number))


def after_saving_next_global(number):
    return Point("after", GlobalUpdater._save, _in_round(number))


def before_commit(number):
    return Point("before", RunStore.commit, _commits(number))


def before_metrics(number):
    """run.json names this round, and the lines that it holds are not yet in metrics.jsonl."""
    return Point("before", RunStore._complete_history, _state(lambda state: state.round == number))


def after_metrics(number):
    return before_metrics(number)._replace(side="after")


def after_commit(number):
    return before_commit(number)._replace(side="after")


def before_committing_last_scores():
    def is_due(state):
        return state.round == state.job["rounds"] and not state.metrics.unscored

    return Point("before", RunStore.commit, _state(is_due))


def before_publishing():
    return Point("before", ModelSelection.publish)


def amid_publishing():
    """The model is written, and its scores are not."""
    return Point("after", RunStore.export)


def before_telling_workers():
    return Point("after", RunStore.commit, _state(lambda state: state.model.published))


def after_telling_workers():
    return Point("before", RunStore.commit, _state(lambda state: state.members.dismissed))


# A simulation's runner


def after_first_site(number):
    return Point("after", SiteRunner.run, _in_round(number))


# A worker


def before_enrolling():
    return Point("before", identity._ask)


def after_spending_invitation():
    return Point("after", identity._ask)


def after_saving_identity():
    return Point("after", identity.Identity._save)


def before_download(number):
    return Point("before", GlobalStore.obtain, _in_round(number))


def amid_download(number):
    is_second = _in_round(number, lambda call: _has_one_chunk(call.nearest(PartialFile)))
    return Point("after", PartialFile.add, is_second)


def after_download(number):
    return Point("after", GlobalStore.obtain, _in_round(number))


def before_rebuilding_global(number):
    """From a compressed difference."""
    is_due = _in_round(number, lambda call: call.is_within(InputFiles._rebuild))
    return Point("before", GlobalStore.put, is_due)


def after_dropping_old_anchor(number):
    return Point("after", GlobalStore.keep_only, _in_round(number))


def before_training():
    return Point("before", Trainer.work)


def amid_training(number):
    return Point("after", Stride.after_step, _in_round(number))


def after_saving_site_state(number):
    return Point("after", InputFiles.save, _in_round(number))


def before_paying():
    return Point("before", Budget.spend)


def after_paying():
    return Point("after", Budget.spend)


def before_upload(number):
    return Point("before", transfers.Transfers.upload, _in_round(number))


def before_closing_upload(number):
    """All is sent but the digest."""
    is_due = _in_round(number, lambda call: call.is_within(transfers._parts))
    return Point("before", Blob.to_proto, is_due)


def after_upload(number):
    return Point("after", transfers.Transfers.upload, _in_round(number))


def before_sharing():
    return Point("before", Masker.share)


def before_masking():
    return Point("before", Masker.masks)


def amid_masking():
    return Point("after", masks.apply)


def before_revealing():
    return Point("before", Masker.reveal)


def after_recording_survivors():
    return Point("after", OpenedSums.record)


def before_acknowledging_end():
    return Point("before", Link.acknowledge_end)


def after_closing_link():
    return Point("after", Link.close)


def before_own_training():
    return Point("before", Trainer.work, lambda call: call.nearest(pb.Assignment).HasField("own"))
