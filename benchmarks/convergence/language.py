"""The held-out tasks on text: a pretrained encoder, trained in full and with LoRA.

It reads the start of a noun's definition in WordNet, and says which of WordNet's 26 kinds the noun
is of: an animal, an act, a place and so on.
"""

import copy
import os
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedstride
from benchmarks.convergence.tasks import UnderAdamW, WithMomentum, in_large_batches, site_rows

# The default is where Debian's wordnet-base puts it.
NOUNS = Path(os.environ.get("WORDNET", "/usr/share/wordnet")) / "data.noun"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FIRST_KIND, KINDS = 3, 26  # WordNet numbers its files of nouns from 3
LENGTH, VOCABULARY, SCORED = 8, 1500, 300

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class Corpus(NamedTuple):
    examples: TensorDataset
    """Tokens, which are padded with 0, and labels."""
    vocabulary: list[int]
    """Each token's number in the pretrained encoder."""


@cache
def corpus() -> Corpus:
    """The definitions whose first tokens are all among the commonest, each once, shuffled."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(ENCODER)
    tokenizer.no_padding()
    kinds = {}
    for line in NOUNS.read_text().splitlines():
        if not line.startswith(" "):  # the licence's lines do
            words = line.partition("| ")[2].partition(";")[0].split()[:LENGTH]
            tokens = tokenizer.encode(" ".join(words), add_special_tokens=False).ids[:LENGTH]
            kinds[tuple(tokens)] = int(line.split()[1]) - FIRST_KIND
    commonest = Counter(chain.from_iterable(kinds)).most_common(VOCABULARY - 1)
    vocabulary = [tokenizer.token_to_id("[PAD]"), *(token for token, _ in commonest)]
    places = {token: place for place, token in enumerate(vocabulary)}
    texts = [text for text in kinds if text and all(token in places for token in text)]
    rows = [[places[token] for token in text] + [0] * (LENGTH - len(text)) for text in texts]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([kinds[text] for text in texts])
    return Corpus(TensorDataset(torch.tensor(rows)[order], labels[order]), vocabulary)


@cache
def pretrained() -> nn.Module:
    """The encoder's first layer, with the embeddings of only the tokens and places in use."""
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng():  # so that a process's first run draws what the later ones do
        encoder = transformers.AutoModel.from_pretrained(
            ENCODER,
            num_hidden_layers=1,
            add_pooling_layer=False,
            attn_implementation="eager",  # the quicker one on so few tokens
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
    tables = encoder.embeddings
    for name, rows in (
        ("word_embeddings", corpus().vocabulary),
        ("position_embeddings", range(LENGTH)),
    ):
        weight = getattr(tables, name).weight.detach()[list(rows)]
        setattr(tables, name, nn.Embedding.from_pretrained(weight, freeze=False))
    return encoder


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, KINDS)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens > 0
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True))


class Definitions(UnderAdamW):
    def __init__(self, skew: str, split: str, seed: int) -> None:
        self.skew, self.split, self.seed = skew, split, seed

    def encoder(self) -> nn.Module:
        return copy.deepcopy(pretrained())

    def model(self) -> nn.Module:
        return Classifier(self.encoder())

    def train_data(self, site: fedstride.Site) -> Subset:
        examples = corpus().examples
        _, labels = examples[: -2 * SCORED]
        return Subset(examples, site_rows(labels, self.skew, site.count, self.seed)[site.index])

    def holdout_data(self) -> DataLoader:
        part = slice(-SCORED, None) if self.split == "test" else slice(-2 * SCORED, -SCORED)
        return in_large_batches(*corpus().examples[part])


class AdaptedDefinitions(Definitions):
    def encoder(self) -> nn.Module:
        from peft import LoraConfig, inject_adapter_in_model

        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value", "dense"])
        return inject_adapter_in_model(adapters, super().encoder())


class DefinitionsWithMomentum(WithMomentum, Definitions): ...


class AdaptedDefinitionsWithMomentum(WithMomentum, AdaptedDefinitions): ...
