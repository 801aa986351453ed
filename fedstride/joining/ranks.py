"""The processes of a site that runs under torchrun, and how they pass bytes to each other."""

import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import Bytes, rechunk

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

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in the ranks' order."""
        messages = [message] * dist.get_world_size()
        for root in range(len(messages)):
            if root == dist.get_rank():
                self.send([message], root)
            else:
                messages[root] = b"".join(self.receive(root))
        return messages

    def send(self, pieces: Iterable[Bytes], root: int = 0) -> None:
        for chunk in rechunk(pieces):
            self.agree(len(chunk), root)
            self._broadcast(torch.frombuffer(bytearray(chunk), dtype=torch.uint8), root)
        self.agree(0, root)

    def receive(self, root: int = 0) -> Iterator[Bytes]:
        while size := self.agree(0, root):
            chunk = torch.empty(size, dtype=torch.uint8, device="cpu")
            yield self._broadcast(chunk, root).numpy().data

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
