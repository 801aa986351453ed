"""Chooses where torch computes."""

from functools import cache

import torch

from fedstride.common.errors import FedstrideError


@cache
def accelerators() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return gpus + ["mps"] * torch.backends.mps.is_available()


def use_device(name: str, threads: int | None, turn: int = 0) -> torch.device:
    """With "auto", processes on one host take the GPUs in `turn`."""
    if threads:
        torch.set_num_threads(threads)
    usable, name = accelerators(), name.lower()
    if name == "auto":
        name = usable[turn % len(usable)] if usable else "cpu"
    if name != "cpu" and name not in usable and f"{name}:0" not in usable:
        raise FedstrideError(
            f"--device {name} is not available here. Use: {', '.join(['auto', 'cpu', *usable])}."
        )
    return torch.device(name)
