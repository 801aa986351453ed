"""The processes of a site that runs under torchrun.

Each rank after the first gets rank 0's files, so that it can take the very same steps.
"""

import os
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import Blob, Bytes, map_file, rechunk
from fedstride.common.tensors.packing import Packing
from fedstride.common.training.weights import Weights
from fedstride.joining.script import Round, Script
from fedstride.joining.session import RoundWork, ScriptSession, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import Inputs

_STATE = "memory", "personal"
_TIMEOUT = timedelta(days=365)


class Ranks:
    """A gloo group of its own, whatever the script's is.

    The wait for other sites outlasts any timeout that suits training. Gloo needs none, since it
    notices when a process has died or closed the group.
    """

    def __init__(self) -> None:
        is_ready = dist.is_available() and dist.is_initialized()
        if not is_ready and os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
            raise FedstrideError(
                "Under torchrun, call torch.distributed.init_process_group() before join."
            )
        self.are_several = is_ready and dist.get_world_size() > 1
        self.is_first = not self.are_several or dist.get_rank() == 0
        self._group: Any = dist.new_group(backend="gloo") if self.are_several else None

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)

    def agree(self, number: int, root: int = 0) -> int:
        """The number that rank `root` gave."""
        if not self.are_several:
            return number
        return int(self._broadcast(torch.tensor([number], dtype=torch.int64, device="cpu"), root))

    def any(self, flag: bool) -> bool:
        count = dist.get_world_size() if self.are_several else 1
        return sum(self.agree(flag, root) for root in range(count)) > 0

    def send(self, pieces: Iterable[Bytes]) -> None:
        for chunk in rechunk(pieces):
            self.agree(len(chunk))
            self._broadcast(torch.frombuffer(bytearray(chunk), dtype=torch.uint8))
        self.agree(0)

    def receive(self) -> Iterator[Bytes]:
        while size := self.agree(0):
            yield self._broadcast(torch.empty(size, dtype=torch.uint8, device="cpu")).numpy().data

    def _broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _TIMEOUT
        try:
            self._group.broadcast([tensor], options).wait()
        except RuntimeError:
            raise FedstrideError(
                "Another rank of this site has failed or left the loop; its own output says why."
            ) from None
        return tensor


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
            yield from script.run_round(work, ranks.agree)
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
