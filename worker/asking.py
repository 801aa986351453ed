"""Holds a job until the site's owner approves it. Nothing that it brings is imported before."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedstride.common import limits
from fedstride.common.errors import SharedError
from fedstride.common.job.bundle import Bundle
from fedstride.common.job.source import code_of
from fedstride.common.job.wire import from_table
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.approval import Approvals, Request
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.tasks import Choice, Offer, SiteTasks

_LOOK_SECONDS = 0.25


def approved_choice(
    tasks: SiteTasks,
    approvals: Approvals,
    directive: Directive,
    download: Callable[[Blob], Path],
    say_waiting: Callable[[str], None],
    shares_tracebacks: bool,
) -> Choice | None:
    """Wait for the owner's decision. None if the job has ended without their approval."""
    run_info, is_over = directive.run_info, directive.message.HasField("end")
    choice = tasks.find(run_info.task)
    source = _own_source(choice.offer) if choice else _brought(run_info, download)
    offer = choice.offer if choice else _offer_for(tasks, run_info.task)
    request = Request(
        name=run_info.name,
        run=run_info.run,
        rounds=run_info.rounds,
        shares_tracebacks=shares_tracebacks,
        describes=run_info.describes,
        recipe=from_table(run_info.recipe),
        task=offer.host.task if choice or not source else source.task,
        code_digest=choice.code.digest + choice.code.algorithm if choice else "",
        data=str(offer.data) if offer.data else None,
        is_brought=not choice,
        is_adapted=bool(choice and run_info.task.digest not in ("", choice.code.digest)),
        source=source,
    )
    if not (verdict := approvals.verdict(request)):
        if is_over:
            return None
        if approvals.pending() != request:
            approvals.ask(request)
            log.info("a job waits for approval: read it with `fedstride pending`")
        say_waiting("waiting for its owner's approval")
        while not (verdict := approvals.verdict(request)):
            directive.pause(_LOOK_SECONDS)
        say_waiting("")
    if verdict == "rejected":
        raise SharedError(f"The owner of {run_info.site.name} has rejected the job.")
    if choice:
        # Its files may have been edited while the job waited.
        if (now := tasks.find(run_info.task)) != choice:
            return approved_choice(
                tasks, approvals, directive, download, say_waiting, shares_tracebacks
            )
        return now._replace(approval=request.digest)
    assert source
    source.unpack(folder := approvals.approved_code)
    host = offer.host._replace(task=source.task, algorithm=source.algorithm, folder=folder)
    code = code_of(source.task, source.algorithm, folder)
    return Choice(offer._replace(host=host), code, request.digest)


def _own_source(offer: Offer) -> Bundle | None:
    with suppress(ValueError):
        return Bundle.of(offer.host.task, offer.host.algorithm, offer.host.folder)
    return None


def _brought(run_info: pb.RunInfo, download: Callable[[Blob], Path]) -> Bundle:
    if not (blob := Blob.if_named(run_info.files)) or blob.size > limits.BUNDLE_BYTES:
        raise SharedError(
            f"The job brings no files for its task, and {run_info.site.name} does not offer it. "
            "Install the task at the site, and pass it with --task."
        )
    try:
        return Bundle.model_validate_json(download(blob).read_bytes())
    except ValidationError:
        raise SharedError("The files that the job brings are malformed.") from None


def _offer_for(tasks: SiteTasks, wanted: pb.Code) -> Offer:
    """Whose data and device a brought task gets: those of its namesake, or else of the first."""
    named = (each for each in tasks.offers if each.host.task.endswith(f":{wanted.name}"))
    return next(named, tasks.offers[0])
