"""A task that tunes a pretrained language model on each site's text, through LoRA adapters."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.site import Site
from fedstride.common.task import Task

with requiring_extra("lora"):
    import peft
    import transformers

_PIECE = 1 << 16  # characters tokenised at once; a tokenizer needs over 100 bytes for each


class Lora(Task):
    """Subclass it to name the `base`. The other settings are the job's [options]."""

    base: str
    """A name on the model hub, or a folder. It is no option, since a site's owner chooses it."""
    revision: str | None = None

    def __init__(
        self,
        rank: int = 8,
        alpha: float = 16,
        modules: str | list[str] | None = None,
        context: int = 128,
        held_out: float = 0.1,
    ) -> None:
        if not hasattr(self, "base"):
            raise FedstrideError(
                'Subclass Lora, and name the model there: base = "distilbert/distilgpt2".'
            )
        for name, value in {"rank": rank, "context": context}.items():
            if type(value) is not int or value < 1:
                raise FedstrideError(
                    f"options.{name} accepts a whole number, 1 or more, not {value!r}."
                )
        if not (isinstance(held_out, (int, float)) and 0 <= held_out < 1):
            raise FedstrideError(
                f"options.held_out accepts a number from 0 to below 1, not {held_out!r}."
            )
        self.rank, self.alpha, self.modules = rank, alpha, modules
        self.context, self.held_out = context, held_out

    def pretrained(self) -> Any:
        """The base, with no adapter. Nothing in its files is run or unpickled."""
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.base, revision=self.revision, use_safetensors=True, trust_remote_code=False
        )

    def text(self, site: Site) -> str:
        """All that the site has. The end of it is held out."""
        if not (site.data and site.data.is_file()):
            raise FedstrideError(
                f"{site.name} needs a text file. Name it with --data, or in the job's workers.data."
            )
        try:
            return site.data.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise FedstrideError(
                f"The text of {site.name} is not UTF-8, from byte {error.start}. Save it as UTF-8."
            ) from None

    def model(self) -> nn.Module:
        base = self.pretrained()
        if self.context > (most := getattr(base.config, "max_position_embeddings", self.context)):
            raise FedstrideError(f"options.context is {self.context}, but the base takes {most}.")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules=self.modules,
            # GPT-2's layers hold their weights transposed.
            fan_in_fan_out=any(isinstance(each, transformers.Conv1D) for each in base.modules()),
        )
        model: nn.Module = peft.get_peft_model(base, config, revision=self.revision)
        return model

    def train_data(self, site: Site) -> TensorDataset:
        return self._blocks(self._split(site)[0])

    def test_data(self, site: Site) -> TensorDataset:
        return self._blocks(self._split(site)[1])

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        tokens, following = batch
        logits = model(input_ids=tokens, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), following.flatten())

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr)

    def save(self, model: Any, folder: Path) -> None:
        # By default peft would ask the hub whether the frozen embeddings had been resized.
        model.save_pretrained(folder, save_embedding_layers=False)

    def _split(self, site: Site) -> tuple[str, str]:
        text = self.text(site)
        cut = len(text) - round(self.held_out * len(text))
        return text[:cut], text[cut:]

    def _blocks(self, text: str) -> TensorDataset:
        """Whole blocks of `context` tokens, each beside the tokens that follow them."""
        tokenizer = _tokenizer(self.base, self.revision)
        encoded = (
            tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            for piece in _pieces(text)
        )
        tokens = torch.cat([torch.tensor(each, dtype=torch.long) for each in encoded])
        end = max(len(tokens) - 1, 0) // self.context * self.context
        return TensorDataset(
            tokens[:end].view(-1, self.context), tokens[1 : end + 1].view(-1, self.context)
        )


@cache  # for all the sites of a simulation
def _tokenizer(base: str, revision: str | None) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        base, revision=revision, trust_remote_code=False
    )


def _pieces(text: str) -> Iterator[str]:
    """Cut where a line ends, if one does, so that no token is split."""
    start = 0
    while len(text) - start > _PIECE:
        stop = text.rfind("\n", start, start + _PIECE) + 1 or start + _PIECE
        yield text[start:stop]
        start = stop
    yield text[start:]
