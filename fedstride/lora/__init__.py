"""Tunes a pretrained language model through LoRA adapters."""

from fedstride.lora.task import Lora

__all__ = ["Lora"]
