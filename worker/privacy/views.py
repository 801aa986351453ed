"""Digests of all that the coordinator gave a site to work from, for its peers to compare.

They are SHA-256 of the contents. The digests that name blobs show damage only: a coordinator could
make two models with the same name.
"""

import copy
import hashlib
import secrets
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.training.session import Session, Work


class Views:
    def __init__(self, store: GlobalStore) -> None:
        self._store = store
        self._frozen: WeakKeyDictionary[Session, bytes] = WeakKeyDictionary()

    def of(self, work: Work) -> pb.View:
        """What must be the same at every site. A field that is not cleared here is bound."""
        session, inputs = work.session, work.inputs
        job, request = copy.copy(session.run_info), copy.copy(work.assignment)
        round_id, is_own = copy.copy(request.round_id), scores_own_model(session, request)
        if session not in self._frozen:
            self._frozen[session] = _digest(session.weights.pack(session.weights.manifest.frozen))
        initial = Blob.if_named(request.initial_personal)
        personal = _of_file(self._store.find(initial) if initial else None)
        numbers = pb.Assignment(numbers=request.numbers)
        for message, fields in (
            (round_id, "attempt scored"),  # which differ by site, and change nothing that it does
            (job, "site lease_seconds files task"),
            (request, "round_id start deltas granted numbers"),
            (request, "anchor personal retained"),  # the site's own: see AgreedFiles
        ):
            for field in fields.split():
                message.ClearField(field)  # type: ignore[arg-type]
        return pb.View(
            round=_of_message(round_id),
            task=_of_message(session.run_info.task),
            job=_of_message(job),
            model=b"" if is_own else _of_file(inputs.start),
            fixed=_digest([self._frozen[session], personal]),
            algorithm=_digest(
                [_of_file(inputs.shared), _of_file(inputs.arrays), _of_message(numbers)]
            ),
            request=_of_message(request),
        )


def scores_own_model(session: Session, assignment: pb.Assignment) -> bool:
    """Whether it only scores a model that the job has each site train for itself."""
    local = session.recipe.local
    trains = assignment.train or assignment.HasField("own")
    return assignment.start_is_own and not trains and bool(local.baseline or local.finetune)


class AgreedFiles:
    """Marks the files of each round whose view the site's pinned peers shared, and uses no others.

    Anchors and site state rightly differ by site, so peers cannot compare them. Unchecked, they
    could be any file that the coordinator once sent to this site alone, or had it make.
    """

    def __init__(self, store: GlobalStore) -> None:
        self._store = store
        self._nowhere = secrets.token_hex(16)

    def mark(self, update: pb.Update, round_: int, start: Path) -> None:
        """Mark an update's global and state. The store keeps a mark for as long as its file."""
        marks = {start: _mark(f"anchor {round_}", update.keys.view.model)}
        for name, blob in update.state.items():
            for path in self._store.own_files(Blob.from_proto(blob)):
                marks[path] = _mark(name, _of_file(path))
        for path, mark in marks.items():
            files.write_file(path.with_name(f"{path.name}.{mark}"), b"")

    def restrict(self, assignment: pb.Assignment) -> pb.Assignment:
        """The assignment, in which each file that has no mark seems to be missing."""
        assignment = copy.copy(assignment)
        anchor = assignment.anchor
        if anchor.downloadable:
            anchor.downloadable = False  # a later download would go unchecked
        own = [(f"anchor {anchor.round}", anchor.blob), ("personal", assignment.personal)]
        for role, named in [*own, *anchor.state.items()]:
            if not (blob := Blob.if_named(named)):
                continue
            path = self._store.find(blob)
            if path and any(path.parent.glob(f"*.{_mark(role, _of_file(path))}")):
                continue
            if path:
                log.warning("%r is not from a round that pinned peers agreed on", role)
            named.digest = self._nowhere
        return assignment


def _mark(role: str, content: bytes) -> str:
    return f"{_digest([content, role.encode()]).hex()}.agreed"


def _of_message(message: pb.RoundId | pb.Code | pb.RunInfo | pb.Assignment) -> bytes:
    return _digest([message.SerializeToString(deterministic=True)])


def _of_file(path: Path | None) -> bytes:
    return _digest(read_chunks(path) if path else [])


def _digest(pieces: Iterable[Bytes]) -> bytes:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()
