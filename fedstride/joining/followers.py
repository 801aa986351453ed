"""The ranks after the first. Each gets rank 0's files, so that it can take the very same steps."""

import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn

from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.tensors.packing import Packing
from fedstride.common.training.weights import Weights
from fedstride.joining.ranks import Ranks
from fedstride.joining.script import Round, Script
from fedstride.joining.session import RoundWork, ScriptSession, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import Inputs

_STATE = "memory", "personal"


class Followers:
    """Rank 0's half of `follow`."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._session: ScriptSession | None = None

    def send_work(self, work: RoundWork) -> None:
        ranks, session = self._ranks, work.session
        if not ranks.are_several:
            return
        ranks.send([work.assignment.SerializeToString()])
        if ranks.agree(session is not self._session):
            self._session = session
            ranks.send([session.run_info.SerializeToString()])
            _synchronise(ranks, session.weights, session.weights.manifest.frozen)
        start, anchor, shared, state, arrays = work.inputs
        for path in (start, anchor, shared, arrays, *map(state.get, _STATE)):
            if ranks.agree(path is not None) and path:
                ranks.send([map_file(path)])

    def finish(self, model: nn.Module) -> None:
        if self._ranks.are_several:
            self._ranks.send([])
            _share_final_model(self._ranks, model)


def follow(script: Script, ranks: Ranks) -> Generator[Round]:
    while message := b"".join(ranks.receive()):
        if ranks.agree(False):
            run_info = pb.RunInfo.FromString(b"".join(ranks.receive()))
            session = ScriptSession(run_info, script.model)
            _synchronise(ranks, session.weights, session.weights.manifest.frozen)
        with ExitStack() as stack:
            start, anchor, shared, arrays, *carried = (
                stack.enter_context(_received(ranks)) if ranks.agree(False) else None
                for _ in range(4 + len(_STATE))
            )
            assert start
            state = {name: path for name, path in zip(_STATE, carried, strict=True) if path}
            inputs = Inputs(start, anchor, shared, state, arrays)
            work = RoundWork(session, pb.Assignment.FromString(message), inputs)
            yield from script.run_round(work, ranks)
    _share_final_model(ranks, script.model)


def _share_final_model(ranks: Ranks, model: nn.Module) -> None:
    weights = weights_of(model)
    for packing in (weights.manifest.moving, weights.manifest.frozen):
        _synchronise(ranks, weights, packing)


def _synchronise(ranks: Ranks, weights: Weights, packing: Packing) -> None:
    """Give every rank these tensors of rank 0's, unless all have them."""
    mark = int(Blob.of(weights.pack(packing)).digest[:15], 16)
    if not ranks.any(ranks.agree(mark) != mark):
        return
    if ranks.is_first:
        ranks.send(weights.pack(packing))
        return
    with _received(ranks) as path:
        weights.load(packing, map_file(path))


@contextmanager
def _received(ranks: Ranks) -> Iterator[Path]:
    """Receive a file, as ranks may share no disk. It has no name, so a kill leaves nothing."""
    with tempfile.TemporaryFile() as file:
        file.writelines(ranks.receive())
        file.flush()
        yield Path(f"/dev/fd/{file.fileno()}")
