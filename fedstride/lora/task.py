"""A task that tunes a pretrained language model on each site's text or chats, through LoRA."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.site import Site
from fedstride.common.training.task import Task
from fedstride.lora.blocks import UNSCORED, Blocks
from fedstride.lora.records import SUFFIXES, Record, looks_like_json, read_records

with requiring_extra("lora"):
    import peft
    import transformers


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
        """All that the site has, as plain text or JSON records. The end of it is held out."""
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
        """The mean of each block's own mean, so that a score does not depend on the batch size."""
        tokens, following = batch
        logits = model(input_ids=tokens, use_cache=False).logits
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), following.flatten(), reduction="none"
        )
        return torch.mean(losses.view_as(following).sum(1) / (following != UNSCORED).sum(1))

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr)

    def save(self, model: Any, folder: Path) -> None:
        # By default peft would ask the hub whether the frozen embeddings had been resized.
        model.save_pretrained(folder, save_embedding_layers=False)

    def _split(self, site: Site) -> tuple[str | list[Record], str | list[Record]]:
        text = self.text(site)
        is_the_file = type(self).text is Lora.text
        is_named_json = is_the_file and site.data and site.data.suffix.lower() in SUFFIXES
        data = read_records(text) if is_named_json or looks_like_json(text) else text
        cut = len(data) - round(self.held_out * len(data))
        return data[:cut], data[cut:]

    def _blocks(self, data: str | list[Record]) -> TensorDataset:
        blocks = Blocks(_tokenizer(self.base, self.revision), self.context)
        return blocks.of_text(data) if isinstance(data, str) else blocks.of_records(data)


@cache  # for all the sites of a simulation
def _tokenizer(base: str, revision: str | None) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        base, revision=revision, trust_remote_code=False
    )
