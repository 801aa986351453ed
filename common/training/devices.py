"""Chooses where torch computes."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log


@cache
def accelerators() -> list[str]:
    """The accelerators that are installed, whether or not they work. Listing them opens none."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [*gpus, "mps"] if torch.backends.mps.is_available() else gpus


@dataclass(frozen=True)
class DeviceChoice:
    """The user's --device. It stays closed until there is a model to put on it."""

    name: str
    turn: int = 0
    """With "auto", processes on one host take the GPUs in turn."""

    def candidates(self) -> list[str]:
        """The accelerators to try, in order."""
        if self.name != "auto":
            return [] if self.name == "cpu" else ["cuda:0" if self.name == "cuda" else self.name]
        found = accelerators()
        return [found[(self.turn + offset) % len(found)] for offset in range(len(found))]

    def open(self, model: nn.Module) -> torch.device:
        """The first device that can train this model, made current on this thread."""
        for device in map(torch.device, self.candidates()):
            if not (problem := _lacks_dtype(device, model) or why_unusable(device)):
                return device
            if self.name != "auto":
                raise FedstrideError(
                    f"--device {self.name} cannot be used: {problem}. Pass --device cpu."
                )
            log.warning("%s is left unused: %s", device, problem)
        return torch.device("cpu")


def use_device(name: str, threads: int | None, turn: int = 0) -> DeviceChoice:
    """Caps torch's threads, and checks the device's name."""
    if threads:
        torch.set_num_threads(threads)
    name = name.lower()
    if name not in ("auto", "cpu") and not {name, f"{name}:0"} & set(accelerators()):
        names = ", ".join(["auto", "cpu", *accelerators()])
        raise FedstrideError(f"--device {name} is not available here. Use: {names}.")
    return DeviceChoice(name, turn)


def why_unusable(device: torch.device) -> str | None:
    """Why the device fails to run a kernel, if it does, as with a broken driver or an old card.

    That opens a context, after which this process's forks cannot use CUDA.
    """
    try:
        make_current(device)
        torch.ones(1, device=device).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def make_current(device: torch.device) -> None:
    """Makes it the GPU that "cuda" means. Each thread has its own."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a batch's tensor. MPS has no float64, and so gets float32."""
    is_too_wide = device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if is_too_wide else tensor).to(device)


def _lacks_dtype(device: torch.device, model: nn.Module) -> str | None:
    if device.type == "mps":
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dtype in (torch.float64, torch.complex128):
                return f"MPS has no float64, which the model's {name} needs"
    return None
